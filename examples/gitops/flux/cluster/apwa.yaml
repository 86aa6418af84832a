# For the directory that `flux bootstrap` syncs. It makes the GitRepository flux-system.
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: apwa, namespace: flux-system}
spec:
  interval: 1h
  sourceRef: {kind: GitRepository, name: flux-system}
  path: ./flux/operator
  prune: true
  wait: true
  timeout: 5m
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: support, namespace: flux-system}
spec:
  dependsOn: [{name: apwa}]
  interval: 10m
  sourceRef: {kind: GitRepository, name: flux-system}
  path: ./workloads
  targetNamespace: support
  prune: true
  # Ready once every job is Complete. For jobs that outlast the timeout, raise it or leave out `wait`.
  wait: true
  timeout: 10m
