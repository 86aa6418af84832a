#!/usr/bin/env bash
# Usage: test.sh [FILE_NAME_PATTERN [JEST_OPTION...]]
source "$(dirname "$0")/common.sh"
need_node
cd "$ROOT"
# The tests' own watches would warn of every API server that a test kills.
export APWA_LOG_LEVEL=error
jest=(npm test --silent -- --testMatch='**/*.e2e.ts' --testPathPatterns="(${1:-})[^/]*\$" --runInBand --testTimeout=300000)
hack/test-tools.sh
# These invariants need no cluster: a log cut at any byte, each provider's quirks, locked-down SQL and templates, old formats.
if [ "${1:-}" = faults ]; then
  npm test --silent -- operator/{engine/{cache/,faults},llm/,store/,tables/query,agents/liquid/} e2e/formats
fi
# The dashboard's token, certificate renewal and the spend alerts need no cluster either.
if [ "${1:-}" = tenancy ]; then
  npm test --silent -- operator/{dashboard/,server/certificate-authority} e2e/chart-spend
fi
# Nothing can be downloaded from inside the cluster's network.
if [[ real-model.e2e.ts =~ ${1:-.} ]]; then hack/model/fetch.sh >/dev/null; fi
if [[ sandbox.e2e.ts =~ ${1:-.} ]]; then "$HERE/sandbox-images.sh"; fi
exec "$HERE/run.sh" "${jest[@]}" "${@:2}"
