#!/usr/bin/env bash
# Installs ogx, a third-party batch server, into the user's cache, and prints the path of its command.
source "$(dirname "$0")/../../hack/tools.sh"
home=$CACHE/ogx
pins=$ROOT/e2e/ogx/requirements.txt
if ! cmp -s "$pins" "$home/requirements.txt"; then
  say "Installing ogx into $home"
  need conda_install uv:uv
  uv venv --quiet --clear --directory "$ROOT/e2e/ogx" "$home"
  UV_NATIVE_TLS=1 uv pip install --quiet --python "$home" --requirements "$pins"
  cp "$pins" "$home"
fi
echo "$home/bin/ogx"
