#!/usr/bin/env bash
# Usage: release.sh STEP...    The steps are npm, chart, images and push. The version is package.json's.
# REGISTRY names the images, BUILDER is buildah or docker, BASE_IMAGE replaces their bases, and OUT takes the files.
# PLATFORMS, such as linux/amd64,linux/arm64, makes each image a manifest list. That needs QEMU's binfmt handlers, and
# with Docker its containerd image store.
source "$(dirname "$0")/tools.sh"
need_node
cd "$ROOT"
version=$(node -p 'require("./package.json").version')
registry=${REGISTRY:-localhost}
mkdir -p "${OUT:=release}"
# NAME:DIRECTORY
images=(apwa:. apwa/sandbox-shell:sandbox-images/shell apwa/sandbox-browser:sandbox-images/browser)

step_npm() { npm pack --loglevel=error --pack-destination "$OUT"; }

# The archive differs from charts/apwa in that it names its image.
step_chart() {
  need conda_install helm:kubernetes-helm
  local chart
  chart=$(mktemp -d)
  cp -R charts/apwa/. LICENSE "$chart"
  sed "s|^image: .*|image: $registry/apwa:$version|" charts/apwa/values.yaml >"$chart/values.yaml"
  helm package "$chart" --version "$version" --app-version "$version" --destination "$chart" >/dev/null
  # npm gives its tarball the same name.
  mv "$chart/apwa-$version.tgz" "$OUT/apwa-chart-$version.tgz"
  rm -rf "$chart"
  {
    printf 'apiVersion: v1\nkind: Namespace\nmetadata:\n  name: apwa-system\n'
    helm template apwa "$OUT/apwa-chart-$version.tgz" --namespace apwa-system --no-hooks
  } >"$OUT/install.yaml"
}

builder_command=${BUILDER:-$(type -P buildah docker | head -1 || true)}
builder() {
  [ -n "$builder_command" ] || die "the images need buildah or Docker."
  "$builder_command" "$@"
}

# Docker builds and pushes a manifest list like any image, and buildah has separate options for one.
uses_buildah_manifest() { [[ -n ${PLATFORMS:-} && $builder_command == *buildah ]]; }

step_images() {
  for image in "${images[@]}"; do
    local reference=$registry/${image%:*}:$version name_option=--tag
    say "Building $reference"
    if uses_buildah_manifest; then
      name_option=--manifest
      # buildah would append to the list of an earlier build.
      if builder manifest exists "$reference"; then builder manifest rm "$reference"; fi
    fi
    builder build ${BASE_IMAGE:+--build-arg "BASE_IMAGE=$BASE_IMAGE"} ${PLATFORMS:+--platform "$PLATFORMS"} \
      "$name_option" "$reference" "${image#*:}"
  done
}

step_push() {
  [ -n "${REGISTRY:-}" ] || die "set REGISTRY, as for the build."
  for image in "${images[@]}"; do
    local reference=$registry/${image%:*}:$version
    if uses_buildah_manifest; then builder manifest push --all "$reference" "docker://$reference"; else builder push "$reference"; fi
  done
  helm push "$OUT/apwa-chart-$version.tgz" "oci://$registry/charts"
}

for step; do "step_$step"; done
