# Every user may discover and call the operator's API. That exposes no data: each request needs a namespace's token.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: apwa-discovery
  {{- include "apwa.labels" . | nindent 2 }}
rules:
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [agentjobs.apwa.dev]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: apwa-discovery
  {{- include "apwa.labels" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: apwa-discovery}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: apwa-proxy
  namespace: {{ .Release.Namespace }}
  {{- include "apwa.labels" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [services/proxy], resourceNames: ["https:apwa:api"], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: apwa-proxy
  namespace: {{ .Release.Namespace }}
  {{- include "apwa.labels" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: apwa-proxy}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}]
