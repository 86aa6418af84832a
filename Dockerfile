ARG BASE_IMAGE=docker.io/library/node:26-slim

# The optimizer's embedding model has a stage of its own, so that no change of code or packages downloads it again.
FROM ${BASE_IMAGE} AS model
WORKDIR /src
COPY operator/api/errors.ts api/
COPY operator/optimizer/lawa/minilm.ts optimizer/lawa/
RUN APWA_EMBEDDING_MODEL=/minilm node -e "import('/src/optimizer/lawa/minilm.ts').then(({ loadMiniLm }) => loadMiniLm())"

FROM ${BASE_IMAGE} AS build
# Sandboxes get a static BusyBox, which runs in any image.
RUN apt-get update && apt-get install -y --no-install-recommends busybox-static && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY package.json package-lock.json ./
# Everything is bundled into dist/ except the native addons of DuckDB, USearch and the image codecs.
RUN npm ci --ignore-scripts --no-audit --no-fund && npm cache clean --force \
  && mkdir -p /addon/@duckdb && cp -r node_modules/@duckdb/node-bindings* /addon/@duckdb/ \
  && cd node_modules && cp -r --parents usearch/package.json usearch/javascript/dist "usearch/prebuilds/linux-$(node -p process.arch)" \
    node-gyp-build bindings file-uri-to-path @napi-rs/canvas @napi-rs/canvas-*-gnu /addon/
COPY . .
RUN node hack/build.mjs && mkdir /app && cp -r package.json LICENSE dist /app/ \
  && install -D -t /.apwa /bin/busybox operator/agents/tools/bridge.sh

FROM ${BASE_IMAGE}
ENV NODE_ENV=production NODE_COMPILE_CACHE=/var/tmp/compile-cache APWA_EMBEDDING_MODEL=/opt/minilm
WORKDIR /app
USER 65532:65532
ENTRYPOINT ["node", "/app/dist/apwa.js"]
COPY --from=model /minilm /opt/minilm
COPY --from=build /addon node_modules/
COPY --from=build /.apwa /.apwa
COPY --from=build /app ./
# Loading each chunk once fills V8's compile cache, which pods then only read.
RUN node --input-type=module -e "for (const chunk of fs.globSync('/app/dist/*-*.js')) await import(chunk)"
