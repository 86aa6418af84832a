#!/usr/bin/env bash
# Joins a second node to the test cluster, and runs the test that loses it during a job.
source "$(dirname "$0")/../hack/tools.sh"
need_node
cd "$ROOT"
run_helm() { e2e/cluster/cluster.sh exec helm --namespace apwa-system "$@"; }

restore_cluster() {
  local status=$?
  trap '' INT TERM
  [ $status -eq 0 ] || e2e/cluster/second-node.sh diagnostics >&2 || true
  e2e/cluster/second-node.sh remove || status=$?
  if [ -n "$revision" ]; then
    run_helm rollback apwa "$revision" || status=$?
  else
    run_helm uninstall apwa --ignore-not-found || status=$?
  fi
  exit $status
}

e2e/cluster/cluster.sh up
e2e/cluster/cluster.sh image
# Empty if the chart is not installed.
revision=$(run_helm list --output json --filter '^apwa$' | node -p 'JSON.parse(fs.readFileSync(0))[0]?.revision ?? ""')
trap restore_cluster EXIT
trap 'exit 130' INT
trap 'exit 143' TERM
e2e/cluster/second-node.sh join
e2e/cluster/cluster.sh exec npm test --silent -- --testMatch='**/second-node.cluster.ts' --runInBand --testTimeout=600000
