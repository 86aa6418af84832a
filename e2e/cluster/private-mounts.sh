#!/usr/bin/env bash
# Runs a command in a new mount namespace's own view of the directories that containerd and the kubelet write to, so
# that the host is left alone and every mount goes away with the cluster's last process.
set -euo pipefail
mount --make-rshared /
mkdir -p /var/lib/cni /var/lib/kubelet
for directory in /run /var/log /var/lib/cni /var/lib/kubelet; do mount -t tmpfs tmpfs $directory; done
# The kubelet insists on these machine-wide settings.
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
  file=$(mktemp -p /run)
  echo "${setting#*=}" >"$file"
  mount --bind "$file" "/proc/sys/${setting%=*}"
done
exec "$@"
