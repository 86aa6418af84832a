#!/usr/bin/env bash
# Usage: soak.sh [SEED]
source "$(dirname "$0")/../hack/tools.sh"
need_node
cd "$ROOT"
npm test --silent -- --testMatch='**/*.soak.ts' &
slow=$!
status=0
APWA_SOAK_SEED=${1:-$RANDOM} APWA_SOAK_ROUNDS=3 e2e/cluster/test.sh faults-kills || status=$?
e2e/upgrade.sh || status=$?
e2e/second-node.sh || status=$?
e2e/flux.sh || status=$?
wait $slow && exit $status
