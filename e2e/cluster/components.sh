# shellcheck shell=bash
# The cluster's processes. Each runs in the state directory, which tells it from another process that got the same pid.
COMPONENTS=(etcd apiserver containerd controller-manager scheduler proxy kubelet policy-agent)

is_own_process() { [[ $(readlink "/proc/$1/cwd" 2>/dev/null) == "$STATE"* ]]; }
get_pid() { cat "$STATE/pid/$1" 2>/dev/null; }
running() { is_own_process "$(get_pid "$1")"; }
# A killed process keeps its ports until its last thread has ended.
ended() { ! grep -qs '^State:.[^ZX]' "/proc/$1"/task/*/status; }

daemon() (
  cd "$STATE" || exit
  # A daemon must not keep the caller's locks and pipes open.
  for fd in /proc/self/fd/*; do fd=${fd##*/}; [ "$fd" -le 2 ] || exec {fd}>&-; done
  setsid "${@:2}" >>"log/$1.log" 2>&1 </dev/null &
  echo $! >"pid/$1"
)

start() {
  ! running "$1" || return 0
  local in_network=(nsenter "--net=$NETNS") admin=--kubeconfig=$ADMIN_CONFIG
  case $1 in
    etcd)
      daemon "$1" "${in_network[@]}" etcd --data-dir=etcd --unsafe-no-fsync --heartbeat-interval=500 --election-timeout=2500 \
        --experimental-watch-progress-notify-interval=1s ;;
    apiserver)
      daemon "$1" "${in_network[@]}" kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address="$NODE_IP" \
        --tls-cert-file=pki/apiserver.crt --tls-private-key-file=pki/apiserver.key --client-ca-file=pki/ca.crt \
        --service-account-key-file=pki/sa.pub --service-account-signing-key-file=pki/sa.key \
        --service-account-issuer=https://kubernetes.default.svc --service-cluster-ip-range="$SERVICE_CIDR" \
        --authorization-mode=Node,RBAC --enable-admission-plugins=OwnerReferencesPermissionEnforcement \
        --feature-gates=SizeBasedListCostEstimate=false --kubelet-preferred-address-types=InternalIP \
        --kubelet-client-certificate=pki/apiserver-kubelet-client.crt --kubelet-client-key=pki/apiserver-kubelet-client.key
      await inside kubectl get --raw /readyz ;;
    containerd)
      daemon "$1" "${in_network[@]}" unshare --mount "$HERE/private-mounts.sh" containerd --config containerd.toml
      await ctr version ;;
    controller-manager)
      daemon "$1" "${in_network[@]}" kube-controller-manager "$admin" --leader-elect=false --secure-port=0 \
        --root-ca-file=pki/ca.crt --service-account-private-key-file=pki/sa.key --flex-volume-plugin-dir=flex ;;
    scheduler)
      daemon "$1" "${in_network[@]}" kube-scheduler "$admin" --leader-elect=false --secure-port=0 ;;
    proxy)
      daemon "$1" "${in_network[@]}" kube-proxy "$admin" --hostname-override=node --cluster-cidr="$POD_CIDR" \
        --conntrack-max-per-core=0 --oom-score-adj=0 ;;
    kubelet)
      daemon "$1" nsenter --target "$(get_pid containerd)" --net --mount --wd kubelet "$admin" --config="$STATE/kubelet.yaml" \
        --root-dir="$STATE/kubelet" --cert-dir="$STATE/kubelet-pki" --hostname-override=node --node-ip="$NODE_IP" ;;
    policy-agent)
      await inside kubectl get node node
      daemon "$1" "${in_network[@]}" kube-router "$admin" --hostname-override=node --run-firewall --run-router=false \
        --run-service-proxy=false --enable-cni=false --service-cluster-ip-range="$SERVICE_CIDR"
      await inside iptables --list-rules KUBE-NWPLCY-DEFAULT ;;
    *) die "no component $1. There are: ${COMPONENTS[*]}." ;;
  esac
}

stop() {
  [ -f "$STATE/pid/$1" ] || die "no component $1 was started. There are: ${COMPONENTS[*]}."
  # The negative pid takes the component's children too, such as an iptables-restore under way.
  if running "$1"; then
    kill -KILL -- "-$(get_pid "$1")"
    await ended "$(get_pid "$1")"
  fi
  # Without the agent's rules this is a cluster that enforces nothing.
  [ "$1" != policy-agent ] || inside iptables-save -t filter | grep -Ev 'KUBE-(ROUTER|POD-FW|NWPLCY)' | inside iptables-restore
}
