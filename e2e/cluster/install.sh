# shellcheck shell=bash
KUBERNETES=1.34
KUBE_ROUTER=v2.1.0

check_machine() {
  [ "$(uname)" = Linux ] || die "the test cluster needs Linux."
  [ "$(id -u)" = 0 ] || die "the test cluster needs root."
  unshare --net --mount true || die "the test cluster needs the right to make network and mount namespaces."
}

install_tools() {
  need apt_install containerd:containerd ip:iproute2 iptables:iptables ipset:ipset conntrack:conntrack \
    busybox:busybox-static buildah:buildah buildah:netavark envsubst:gettext-base \
    mmdebstrap:mmdebstrap mmdebstrap:debian-archive-keyring tcpdump:tcpdump
  if ldd "$(command -v busybox)" >/dev/null 2>&1; then apt_install busybox-static; fi
  # A machine's own kubectl and runc can be far older than the cluster, so they come with it.
  need conda_install kube-apiserver:kubernetes-server=$KUBERNETES kubelet:kubernetes-node=$KUBERNETES \
    kube-apiserver:kubernetes-client=$KUBERNETES kubelet:runc helm:kubernetes-helm etcd:etcd coredns:coredns
  [ -d "$CACHE/tools/lib/cni" ] || conda_install cni-plugins
  have kube-router || need conda_install go:go-nocgo
}

build_policy_agent() {
  ! have kube-router || return 0
  say "Building kube-router, the NetworkPolicy agent (once, a few minutes)"
  GOBIN=$CACHE/bin go_build install github.com/cloudnativelabs/kube-router/v2/cmd/kube-router@$KUBE_ROUTER ||
    die "cannot build kube-router $KUBE_ROUTER. Put it on PATH and run this again."
}
