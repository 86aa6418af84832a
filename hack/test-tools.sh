#!/usr/bin/env bash
# Installs the S3 and PostgreSQL servers, and the outside tools that judge the chart, the workflow and the statuses.
source "$(dirname "$0")/tools.sh"
need conda_install helm:kubernetes-helm actionlint:actionlint weed:seaweedfs
"$ROOT/hack/postgres.sh" >/dev/null

# Only the one file is taken, because installing Debian 12's package would start a server.
if ! have promtool; then
  say "Taking promtool from its Debian package"
  packages=$(mktemp -d)
  (cd "$packages" && apt-get update -qq && { apt-get download -qq promtool || apt-get download -qq prometheus; } 2>/dev/null &&
    dpkg-deb --extract ./*.deb . && install -D -t "$CACHE/bin" usr/bin/promtool) ||
    die "cannot install promtool. Put it on PATH (https://prometheus.io/download) and run this again."
  rm -rf "$packages"
fi

built=$CACHE/apwa-health.built
source_sum=$(cat "$ROOT"/e2e/health/* | cksum)
if ! have apwa-health || [ "$source_sum" != "$(cat "$built" 2>/dev/null)" ]; then
  need conda_install go:go-nocgo
  say "Building apwa-health, which holds kstatus and Argo CD's Lua interpreter"
  (cd "$ROOT/e2e/health" && go_build build -o "$CACHE/bin/apwa-health" .)
  echo "$source_sum" >"$built"
fi
