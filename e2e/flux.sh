#!/usr/bin/env bash
# Usage: flux.sh [build | test]
# Builds Flux's source and kustomize controllers, and runs the test in which they apply examples/gitops.
source "$(dirname "$0")/../hack/tools.sh"
FLUX_VERSION=v1.10.3
FLUX_DIRECTORY=$CACHE/flux-$FLUX_VERSION

# `go install` does not support replace directives, so the controller is built as the main module.
build_controller() (
  module=github.com/fluxcd/$1
  say "Building $module $FLUX_VERSION (once, several minutes)"
  renice -n 19 -p $BASHPID >/dev/null
  build_directory=$(mktemp -d)
  trap 'rm -rf "$build_directory"' EXIT
  cd "$build_directory"
  go mod download "$module@$FLUX_VERSION"
  cp -R --no-preserve=mode "$(go env GOMODCACHE)/$module@$FLUX_VERSION/." .
  # The archive omits ./api, which is published as a module of its own.
  go mod edit -dropreplace "$module/api"
  mkdir -p "$FLUX_DIRECTORY/crds"
  cp config/crd/bases/*.yaml "$FLUX_DIRECTORY/crds"
  go_build build -mod=mod -o "$FLUX_DIRECTORY/$1" . || die "cannot build $module $FLUX_VERSION."
)

build_controllers() {
  local controller
  for controller in kustomize-controller source-controller; do
    [ ! -x "$FLUX_DIRECTORY/$controller" ] || continue
    need conda_install go:go-nocgo
    build_controller $controller
  done
}

remove_flux() {
  local status=$?
  set +e
  kill -KILL "${controller_pids[@]}"
  wait "${controller_pids[@]}" 2>/dev/null
  if [ $status -ne 0 ]; then
    tail -n 20 "$APWA_FLUX_WORK_DIRECTORY"/*.log
    kubectl get gitrepositories,kustomizations,agentjobs,pods --all-namespaces
  fi
  # No controller is left to remove the finalizers.
  kubectl -n flux-system get gitrepositories,kustomizations -o name |
    xargs --no-run-if-empty kubectl -n flux-system patch --type=merge --patch '{"metadata":{"finalizers":null}}' >/dev/null
  kubectl delete namespace flux-system support --ignore-not-found --timeout=60s >/dev/null || status=1
  kubectl delete -f "$FLUX_DIRECTORY/crds" --ignore-not-found --timeout=60s >/dev/null || status=1
  rm -rf "$APWA_FLUX_WORK_DIRECTORY"
  exit $status
}

# start_controller NAME ARGUMENT...
start_controller() {
  "$FLUX_DIRECTORY/$1" --metrics-addr=0 --health-addr=0 "${@:2}" >"$APWA_FLUX_WORK_DIRECTORY/$1.log" 2>&1 &
  controller_pids+=($!)
}

run_test() {
  [ -n "${APWA_E2E_HOST:-}" ] || die "APWA_E2E_HOST is not set: run e2e/flux.sh without arguments."
  controller_pids=()
  APWA_FLUX_WORK_DIRECTORY=$(mktemp -d)
  export APWA_FLUX_WORK_DIRECTORY
  trap remove_flux EXIT
  trap 'exit 1' INT TERM
  kubectl create namespace flux-system >/dev/null
  kubectl apply --server-side -f "$FLUX_DIRECTORY/crds" >/dev/null
  kubectl wait --for=condition=Established -f "$FLUX_DIRECTORY/crds" >/dev/null
  mkdir "$APWA_FLUX_WORK_DIRECTORY/artifacts"
  start_controller source-controller --storage-path="$APWA_FLUX_WORK_DIRECTORY/artifacts" \
    --storage-addr=127.0.0.1:19090 --storage-adv-addr=127.0.0.1:19090
  start_controller kustomize-controller --requeue-dependency=2s
  npm test --silent -- --testMatch='**/flux.cluster.ts' --runInBand --testTimeout=300000
}

cd "$ROOT"
case ${1:-} in
  build) build_controllers ;;
  test) run_test ;;
  '')
    build_controllers
    need_node
    # Not run.sh, which also accepts an external cluster: remove_flux deletes Flux's CRDs.
    e2e/cluster/cluster.sh up
    e2e/cluster/cluster.sh image
    exec e2e/cluster/cluster.sh exec e2e/flux.sh test
    ;;
  *) die "usage: $0 [build | test]" ;;
esac
