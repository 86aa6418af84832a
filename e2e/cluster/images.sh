# shellcheck shell=bash
# Images are built with buildah and handed straight to containerd: no daemon and no registry.
BASE_IMAGE=localhost/node:26

buildah() { BUILDAH_ISOLATION=chroot command buildah --root "$CACHE/images" --runroot "/run/$NAME-images" --storage-driver overlay "$@"; }

# build_from_directory IMAGE DIRECTORY BUILDAH_CONFIG_OPTION...
build_from_directory() {
  local container
  container=$(buildah from scratch)
  cp -a "$2/." "$(buildah mount "$container")"
  buildah config "${@:3}" "$container"
  buildah commit --quiet --rm "$container" "$1" >/dev/null
}

# Stands in for node:26-slim: Debian, Node 26 in /usr/local and a `node` user.
make_base() {
  local work root
  work=$(mktemp -d) root=$work/root
  # apt reads the new system as a user of its own.
  chmod 755 "$work"
  say "Making the base image (once)"
  mmdebstrap --quiet --variant=apt --include=libstdc++6 bookworm "$root"
  conda create "$work/node" --relocate-prefix /usr/local nodejs=26 || die "the base image needs micromamba (https://mamba.readthedocs.io)."
  rm -rf "$work"/node/{include,conda-meta} "${root:?}/usr/local"
  mv "$work/node" "$root/usr/local"
  chroot "$root" useradd --uid 1000 --create-home node
  # Builds download through whatever proxy the host trusts.
  install -D -m 644 /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/ca-certificates.crt"
  build_from_directory $BASE_IMAGE "$root" --cmd node --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    --env NODE_EXTRA_CA_CERTS=/etc/ssl/certs/ca-certificates.crt
  rm -rf --one-file-system "$work"
}

# Holds each pod's namespaces open, and gives tests a small image with a shell, wget and nc.
make_busybox() {
  local root
  root=$(mktemp -d)
  chmod 755 "$root"
  install -D "$(command -v busybox)" "$root/bin/busybox"
  chroot "$root" /bin/busybox --install -s /bin
  build_from_directory localhost/busybox:dev "$root" --user 65535:65535 --env PATH=/bin --cmd 'sleep 2147483647'
  rm -rf "$root"
}

# Sends only the layers that containerd lacks.
load_image() {
  local layout=$STATE/oci loaded=$STATE/loaded-${1//\//-} id
  id=$(buildah inspect --type image --format '{{.FromImageID}}' "$1")
  [ "$id" != "$(cat "$loaded" 2>/dev/null)" ] || return 0
  rm -f "$layout/index.json"
  buildah push --quiet "$1" "oci:$layout:$1"
  tar -C "$layout" -c --exclude-from=<(ctr content ls -q | cut -d: -f2) oci-layout index.json blobs |
    ctr images import - >/dev/null
  echo "$id" >"$loaded"
}

make_system_images() {
  buildah inspect --type image localhost/busybox:dev >/dev/null 2>&1 || make_busybox
  buildah inspect --type image $BASE_IMAGE >/dev/null 2>&1 || make_base
}

load_system_images() {
  make_system_images
  load_image localhost/busybox:dev
  load_image $BASE_IMAGE
}

# build_image IMAGE CONTEXT
build_image() {
  say "Building $1"
  # Each lock file leaves half a gigabyte of cached layers behind.
  if ! cmp -s "$ROOT/package-lock.json" "$CACHE/images.lock"; then
    buildah rmi --prune >/dev/null || true
    cp "$ROOT/package-lock.json" "$CACHE/images.lock"
  fi
  buildah build --layers --build-arg BASE_IMAGE=$BASE_IMAGE --tag "$1" "$2" >"$CACHE/build.log" 2>&1 ||
    { tail -40 "$CACHE/build.log" >&2; die "cannot build $1."; }
}

provide_image() {
  build_image "$@"
  load_image "$1"
}

# Runs a command with the name and the context of each image that the sandbox tests and benchmark use.
each_sandbox_image() {
  "$1" localhost/sandbox-shell:dev "$ROOT/sandbox-images/shell"
  "$1" localhost/sandbox-browser:dev "$ROOT/sandbox-images/browser"
  "$1" localhost/third-party-server:dev "$ROOT/e2e/third-party-server"
}
