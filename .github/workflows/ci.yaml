name: CI
on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: mamba-org/setup-micromamba@v2
      # The test cluster needs root.
      - run: sudo env "PATH=$PATH" .ci/run

  publish:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: write
      packages: write
    env:
      BUILDER: docker
      PLATFORMS: linux/amd64,linux/arm64
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/setup-node@v4
        with: {node-version: 26, registry-url: "https://registry.npmjs.org"}
      - uses: azure/setup-helm@v4
      # Only the containerd image store holds an image for several platforms.
      - uses: docker/setup-docker-action@v4
        with:
          daemon-config: '{"features": {"containerd-snapshotter": true}}'
      - uses: docker/setup-qemu-action@v3
      - name: Check the tag against package.json
        run: test "$GITHUB_REF_NAME" = "v$(jq -r .version package.json)"
      - name: Log in to the registry
        env:
          TOKEN: ${{ github.token }}
        run: |
          echo "REGISTRY=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_ENV"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
      - run: make release
      - run: hack/release.sh push
      - name: Make the GitHub release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" release/* --verify-tag --notes-file CHANGELOG.md
      - name: Publish to npm, if the repository has a token
        env:
          NODE_AUTH_TOKEN: ${{ secrets.NPM_TOKEN }}
        run: if [ -n "$NODE_AUTH_TOKEN" ]; then npm publish "./release/apwa-${GITHUB_REF_NAME#v}.tgz"; fi
