#!/usr/bin/env bash
# Builds the released commit's image and chart, and runs the test that upgrades a running job from them.
source "$(dirname "$0")/../hack/tools.sh"
need_node
cd "$ROOT"
RELEASE_COMMIT=f6135e6
release_directory=$CACHE/release-$RELEASE_COMMIT
mkdir -p "$release_directory"
git archive $RELEASE_COMMIT | tar -x -C "$release_directory"
e2e/cluster/cluster.sh up
e2e/cluster/cluster.sh image localhost/apwa:release "$release_directory"
APWA_RELEASE_CHART=$release_directory/charts/apwa exec e2e/cluster/run.sh \
  npm test --silent -- --testMatch='**/upgrade.release.ts' --runInBand --testTimeout=600000
