#!/usr/bin/env bash
# A real one-node Kubernetes cluster in a network namespace with no route out. See docs/contributing.md.
source "$(dirname "$0")/common.sh"
source "$HERE/install.sh"
source "$HERE/components.sh"
source "$HERE/images.sh"

FREE_VOLUMES=32
APWA_IMAGE=localhost/apwa:dev

render() (
  COREDNS=$(command -v coredns)
  export NAME STATE CACHE NODE_IP DNS_IP POD_CIDR SERVICE_CIDR KUBERNETES ADMIN_CONFIG COREDNS
  envsubst <"$HERE/config/$1"
)

is_up() { [ -f "$STATE/ready" ] && running etcd && running containerd; }

# One per controller under cgroup v1, and one in all under v2.
cgroups() { findmnt --noheadings --list --types cgroup,cgroup2 --output TARGET | sed "s|\$|/$NAME|"; }

make_cgroups() {
  local group setting
  for group in $(cgroups); do
    mkdir -p "$group"
    for setting in cpuset.cpus cpuset.mems; do
      [ ! -f "$group/../$setting" ] || cat "$group/../$setting" >"$group/$setting"
    done
  done
}

make_network() {
  ip netns add "$NAME"
  inside ip -batch - <<EOF
link set lo up
link add node0 type bridge
address add $NODE_IP/24 dev node0
link set node0 up
route add $SERVICE_CIDR dev node0
EOF
  inside sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1 ||
    die "the test cluster needs the br_netfilter kernel module: run 'modprobe br_netfilter'."
}

configure() {
  local file
  mkdir -p "$STATE"/{log,pid,cni,volumes}
  for file in kubeadm.yaml kubelet.yaml containerd.toml; do render $file >"$STATE/$file"; done
  render pods.conflist >"$STATE/cni/pods.conflist"
  inside kubeadm init phase certs all --config "$STATE/kubeadm.yaml" >"$STATE/log/kubeadm.log" 2>&1 &&
    inside kubeadm init phase kubeconfig super-admin --config "$STATE/kubeadm.yaml" --kubeconfig-dir "$STATE" \
      >>"$STATE/log/kubeadm.log" 2>&1 || die "kubeadm failed: see $STATE/log/kubeadm.log."
}

# There is no provisioner: each `up` erases released volumes and fills the pool again.
refill_volumes() {
  local volumes name free
  volumes=$(inside kubectl get pv --no-headers -o custom-columns=:metadata.name,:status.phase)
  for name in $(awk '/^pool-.* Released/ {print $1}' <<<"$volumes"); do
    echo "$name"
    rm -rf "$STATE/volumes/$name"
  done | inside xargs --no-run-if-empty kubectl delete pv --wait=false >/dev/null
  free=$(grep -c '^pool-.* Available' <<<"$volumes") || true
  [ "$free" -lt $FREE_VOLUMES ] || return 0
  for name in $(seq -f "pool-$EPOCHSECONDS-%g" $((FREE_VOLUMES - free))); do
    mkdir -m 777 "$STATE/volumes/$name"
    VOLUME=$name render volume.yaml
  done | inside kubectl create --validate=false -f - >/dev/null
}

# Builds all that the tests will need, and starts nothing.
prepare() {
  build_policy_agent &
  make_system_images
  each_sandbox_image build_image
  build_image $APWA_IMAGE "$ROOT"
  wait $!
}

create() {
  install_tools
  build_policy_agent
  down
  say "Starting the test cluster"
  make_network
  make_cgroups
  configure
  start etcd
  start containerd
  load_system_images
}

up() {
  local component
  check_machine
  is_up || create
  for component in "${COMPONENTS[@]}"; do start "$component"; done
  if [ ! -f "$STATE/ready" ]; then
    render addons.yaml | inside kubectl apply -f - >/dev/null
    await inside kubectl --namespace kube-system rollout status deployment/coredns --timeout=5s
    touch "$STATE/ready"
  fi
  refill_volumes
}

# Asks no daemon for help, so that it also clears up after a cluster that was killed.
processes() {
  local pid group
  for pid in $(ip netns pids "$NAME" 2>/dev/null); do ! is_own_process "$pid" || echo "$pid"; done
  for group in $(cgroups); do find "$group" -name cgroup.procs -exec cat {} + 2>/dev/null || true; done
}

kill_processes() {
  local pids
  pids=$(processes | sort -u)
  [ -z "$pids" ] || { xargs kill -KILL <<<"$pids"; return 1; }
}

down() {
  local group
  [ -e "$STATE" ] || [ -e "$NETNS" ] || return 0
  check_machine
  await kill_processes
  for group in $(cgroups); do [ ! -d "$group" ] || await find "$group" -depth -type d -delete; done
  [ ! -e "$NETNS" ] || ip netns delete "$NAME"
  rm -rf --one-file-system "$STATE"
}

# A directory of $2 bytes that can really fill up, in the mount namespace that the kubelet sees. Without a size, removes it.
tmpfs() {
  local directory=$STATE/volumes/$1 node=(nsenter --target "$(get_pid containerd)" --mount)
  if [ -n "${2:-}" ]; then
    mkdir "$directory"
    "${node[@]}" mount -t tmpfs -o "size=$2" tmpfs "$directory"
    echo "$directory"
  else
    "${node[@]}" umount "$directory"
    rmdir "$directory"
  fi
}

need_up() { is_up || die "the test cluster is not running: run 'make cluster-up'."; }

case ${1:-} in
  up | down | is_up | check_machine | install_tools | prepare) "$1" ;;
  start | stop) need_up; "$1" "${2:-}" ;;
  image) need_up; provide_image "${2:-$APWA_IMAGE}" "${3:-$ROOT}" ;;
  sandbox-images) need_up; each_sandbox_image provide_image ;;
  tmpfs) need_up; tmpfs "${@:2}" ;;
  signal) need_up; ctr task kill --signal "$3" "$2" ;;
  exec) need_up; inside APWA_E2E_HOST="$NODE_IP" APWA_E2E_IMAGE=$APWA_IMAGE "${@:2}" ;;
  *) die "usage: $0 up | down | start COMPONENT | stop COMPONENT | image [NAME CONTEXT] | tmpfs NAME [SIZE] | signal CONTAINER SIGNAL | exec COMMAND..." ;;
esac
