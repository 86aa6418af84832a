# shellcheck shell=bash
# Sourced by the project's scripts: installs what the machine lacks, into the user's cache where it can.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/apwa
export PATH=$CACHE/tools/bin:$CACHE/bin:$PATH

say() { echo "==> $*" >&2; }
die() { echo "error: $*" >&2; exit 1; }
have() { type -P "$1" >/dev/null; }

# conda ACTION PREFIX ARGUMENT...
conda() {
  local client
  client=$(type -P micromamba mamba conda | head -1) || true
  [ -n "$client" ] && "$client" "$1" -y -q --override-channels -c conda-forge -p "${@:2}" >&2
}

conda_install() {
  local action=create
  [ ! -d "$CACHE/tools/conda-meta" ] || action=install
  say "Installing $* from conda-forge into $CACHE/tools"
  conda $action "$CACHE/tools" "$@" ||
    die "cannot install: $*. Put these on PATH, or install micromamba (https://mamba.readthedocs.io) and run this again."
  hash -r
}

apt_install() {
  say "Installing $* with apt-get"
  { apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"; } >/dev/null ||
    die "cannot install: $*. Install these with your package manager and run this again."
}

# need INSTALLER COMMAND:PACKAGE...
need() {
  local pair missing=()
  for pair in "${@:2}"; do have "${pair%%:*}" || missing+=("${pair#*:}"); done
  [ ${#missing[@]} -eq 0 ] || "$1" "${missing[@]}"
}

# go_build build|install ARGUMENT...    These are test tools, so a quick build matters more than a quick program.
go_build() {
  CGO_ENABLED=0 GOGC=400 go "$1" -buildvcs=false -gcflags='all=-dwarf=false -N -l' -ldflags='-s -w' "${@:2}" 2>&1 |
    sed '/^go: downloading/d' >&2
}

need_node() {
  node -e 'process.exit(parseInt(process.versions.node) >= 26 ? 0 : 1)' 2>/dev/null || conda_install nodejs=26
  local installed=$ROOT/node_modules/.package-lock.json
  if [ "$ROOT/package-lock.json" -nt "$installed" ]; then
    say "Installing npm packages"
    (cd "$ROOT" && npm install --no-save --ignore-scripts --no-audit --no-fund --loglevel=error >&2)
    touch "$installed"
  fi
}
