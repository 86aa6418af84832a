#!/usr/bin/env bash
# Usage: bench.sh [NAME [FLAG...]]
source "$(dirname "$0")/tools.sh"
need_node
cd "$ROOT"
ulimit -n "$(ulimit -Hn)" 2>/dev/null || true

# Each peer has an environment of its own, made again when its pins change.
install_peer() {
  local pins=bench/peers/$1/requirements.txt home=$APWA_PEERS/$1
  [ -f "$pins" ] || die "there is no peer $1. Choose all, or among: $(all_peers | xargs)."
  ! cmp -s "$pins" "$home/requirements.txt" || return 0
  say "Installing $1 into $home"
  if [ "$1" = langgraph ]; then
    xargs npm install --prefix "$home" --save-exact --ignore-scripts --no-audit --no-fund --loglevel=error <"$pins" >&2
  else
    need conda_install uv:uv
    uv venv --quiet --clear --directory "bench/peers/$1" "$home"
    UV_NATIVE_TLS=1 uv pip sync --quiet --python "$home" "$pins"
  fi
  cp "$pins" "$home"
}
all_peers() { (cd bench/peers && dirname -- */requirements.txt); }

launch=(node)
if [[ " ${*:2} " =~ \ --peers[\ =]([^ ]+) ]]; then
  peers=${BASH_REMATCH[1]//,/ }
  [ "$peers" != all ] || peers=$(all_peers)
  # Some peers send telemetry or probe cloud addresses, so the whole benchmark gets a network with only loopback.
  launch=(unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' - node)
  "${launch[@]}" --version >/dev/null || die "peers need Linux with user namespaces, unshare and ip."
  export APWA_PEERS=$CACHE/peers
  for peer in $peers; do install_peer "$peer"; done
fi

npm run --silent build
for name in ${1:-flat cluster}; do
  [ -f "bench/$name.ts" ] || die "there is no benchmark bench/$name.ts."
  if [ "$name" = sandbox ]; then e2e/cluster/sandbox-images.sh; fi
  if [[ $name =~ ^(cluster|sandbox|scale|shares|small)$ ]]; then launch=(e2e/cluster/run.sh node); fi
  "${launch[@]}" "bench/$name.ts" "${@:2}"
done
