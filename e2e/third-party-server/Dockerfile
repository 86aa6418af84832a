# Someone else's stdio MCP server, as npm has it.
ARG BASE_IMAGE=docker.io/library/node:26-slim

FROM ${BASE_IMAGE}
RUN npm install --global --ignore-scripts --no-audit --no-fund @modelcontextprotocol/server-filesystem@2026.8.31
