ARG BASE_IMAGE=docker.io/library/node:26-slim

FROM ${BASE_IMAGE}
RUN apt-get update \
  && apt-get install -y --no-install-recommends chromium-headless-shell fonts-dejavu-core \
  && rm -rf /var/lib/apt/lists/*
RUN npm install --global --ignore-scripts --no-audit --no-fund @playwright/mcp@0.0.88 && npm cache clean --force
WORKDIR /workspace
USER 65532:65532
# Chromium's own sandbox needs privileges that a restricted pod lacks. The pod is the sandbox.
ENTRYPOINT ["playwright-mcp", "--port=8931", "--headless", "--isolated", "--no-sandbox", "--image-responses=omit", \
  "--browser=chromium", "--executable-path=/usr/bin/chromium-headless-shell"]
