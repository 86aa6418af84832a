#!/usr/bin/env bash
# A second node for the test cluster, with its own containerd, kubelet, kube-proxy and policy agent. A veth pair joins
# its network namespace to the first node's. It has no default route.
# shellcheck disable=SC2034
source "$(dirname "$0")/cluster.sh" check_machine

FIRST_STATE=$STATE
FIRST_NETNS=$NETNS
FIRST_NODE_IP=$NODE_IP
FIRST_POD_CIDR=$POD_CIDR
GATEWAY_IP=10.99.1.1
NODE_NAME=second-node
LINK=veth-second

# From here on, the functions of cluster.sh act on the second node.
NAME=apwa-second-node
STATE=/var/lib/$NAME
NETNS=/run/netns/$NAME
NODE_IP=10.99.1.2
POD_CIDR=10.244.4.0/24

run_on_first_node() { NETNS=$FIRST_NETNS inside "$@"; }

create_link() {
  ip netns add $NAME
  run_on_first_node ip -batch - <<BATCH
link add $LINK type veth peer name $LINK netns $NAME
address add $GATEWAY_IP/30 dev $LINK
link set $LINK up
route add $POD_CIDR via $NODE_IP
BATCH
  inside ip -batch - <<BATCH
link set lo up
address add $NODE_IP/30 dev $LINK
link set $LINK up
route add $FIRST_NODE_IP via $GATEWAY_IP
route add $FIRST_POD_CIDR via $GATEWAY_IP
route add $SERVICE_CIDR dev $LINK
BATCH
  inside sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1
}

write_config() {
  local file
  mkdir -p $STATE/{log,pid,cni,pki}
  cp "$FIRST_STATE/pki/ca.crt" $STATE/pki
  for file in kubelet.yaml containerd.toml; do render $file >$STATE/$file; done
  render pods.conflist >$STATE/cni/pods.conflist
}

join_node() {
  local in_network=(nsenter "--net=$NETNS") identity=("--kubeconfig=$ADMIN_CONFIG" "--hostname-override=$NODE_NAME")
  remove_node
  say "Joining $NODE_NAME"
  create_link
  make_cgroups
  write_config
  start containerd
  STATE=$FIRST_STATE ctr images export - localhost/busybox:dev "$APWA_IMAGE" | ctr images import - >/dev/null
  # The taint excludes every pod that does not tolerate it: the volumes and CoreDNS exist only for the first node.
  daemon kubelet nsenter --target "$(get_pid containerd)" --net --mount --wd kubelet "${identity[@]}" \
    --config=$STATE/kubelet.yaml --root-dir=$STATE/kubelet --cert-dir=$STATE/kubelet-pki --node-ip=$NODE_IP \
    --register-with-taints=$NODE_NAME=true:NoSchedule
  await inside kubectl wait --for=condition=Ready node/$NODE_NAME --timeout=5s
  daemon proxy "${in_network[@]}" kube-proxy "${identity[@]}" --cluster-cidr=$POD_CIDR --conntrack-max-per-core=0 \
    --oom-score-adj=0
  daemon policy-agent "${in_network[@]}" kube-router "${identity[@]}" --run-firewall --run-router=false \
    --run-service-proxy=false --enable-cni=false --service-cluster-ip-range="$SERVICE_CIDR"
  await inside iptables --table nat --list-rules KUBE-SERVICES
  await inside iptables --list-rules KUBE-NWPLCY-DEFAULT
}

# The link goes down first, so that peers receive no FIN or RST, as in a power failure. The Node object remains.
kill_node() {
  inside ip link set $LINK down
  await kill_processes
}

remove_node() {
  down
  # The kernel deletes the pair with the namespace, but asynchronously.
  run_on_first_node ip link delete $LINK 2>/dev/null || true
  run_on_first_node kubectl delete node $NODE_NAME --ignore-not-found
  # No kubelet remains to confirm the termination of these pods.
  run_on_first_node kubectl delete pods --all-namespaces --field-selector spec.nodeName=$NODE_NAME --force >/dev/null 2>&1
}

print_diagnostics() {
  tail -n 15 $STATE/log/*.log || true
  run_on_first_node kubectl get nodes,pods --all-namespaces --output wide
}

case ${1:-} in
  join | kill | remove) "$1_node" ;;
  diagnostics) print_diagnostics ;;
  *) die "usage: $0 join | kill | remove | diagnostics" ;;
esac
