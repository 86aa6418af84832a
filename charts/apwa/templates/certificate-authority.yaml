# The operator generates the Secret apwa-ca at its first start, so that the chart renders the same output each time.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: apwa-certificate-authority
  namespace: {{ .Release.Namespace }}
  {{- include "apwa.labels" . | nindent 2 }}
rules:
  # RBAC cannot restrict `create` to a name.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [apwa-ca], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: apwa-certificate-authority
  namespace: {{ .Release.Namespace }}
  {{- include "apwa.labels" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: apwa-certificate-authority}
subjects: [{kind: ServiceAccount, name: apwa, namespace: {{ quote .Release.Namespace }}}]
