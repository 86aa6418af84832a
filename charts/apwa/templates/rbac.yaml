apiVersion: v1
kind: ServiceAccount
metadata:
  name: apwa
  namespace: {{ .Release.Namespace }}
  {{- include "apwa.labels" . | nindent 2 }}
  annotations: {{ toJson .Values.operator.serviceAccountAnnotations }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: apwa-operator
  {{- include "apwa.labels" . | nindent 2 }}
rules:
  - apiGroups: [apwa.dev]
    resources: [models, datatables, subtasktemplates, capabilities, agentjobs, workflowgraphs]
    verbs: [list, watch]
  - apiGroups: [apwa.dev]
    resources: [models/status, datatables/status, subtasktemplates/status, capabilities/status, agentjobs/status, workflowgraphs/status]
    verbs: [update]
  # To publish a job's outputs, and to send the probes of opt-in.yaml.
  - {apiGroups: [apwa.dev], resources: [datatables], verbs: [create, patch]}
  # To set the finalizer that cancels a deleted job's batches.
  - {apiGroups: [apwa.dev], resources: [agentjobs], verbs: [patch]}
  # To annotate and serve a WorkflowGraph, and to generate its API key. The operator cannot read users' Secrets.
  - {apiGroups: [apwa.dev], resources: [workflowgraphs], verbs: [patch]}
  - {apiGroups: [apps], resources: [deployments], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [services], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch, create, delete]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [batch], resources: [jobs], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  - {apiGroups: [""], resources: [serviceaccounts], verbs: [get, create]}
  # To check a claim's opt-in label.
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
  # Only an event reports that a quota prevents a Job from creating its pod.
  - {apiGroups: [""], resources: [events], verbs: [create, list]}
{{- range .Values.namespaces | default (list "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if . }}RoleBinding{{ else }}ClusterRoleBinding{{ end }}
metadata:
  name: apwa-operator
  {{- with . }}
  namespace: {{ quote . }}
  {{- end }}
  {{- include "apwa.labels" $ | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: apwa-operator}
subjects: [{kind: ServiceAccount, name: apwa, namespace: {{ quote $.Release.Namespace }}}]
{{- end }}
---
# Cluster-scoped permissions: reviewing a token, and resolving the Service that a URL names.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: apwa-lookups
  {{- include "apwa.labels" . | nindent 2 }}
rules:
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [""], resources: [services], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: apwa-lookups
  {{- include "apwa.labels" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: apwa-lookups}
subjects: [{kind: ServiceAccount, name: apwa, namespace: {{ quote .Release.Namespace }}}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: apwa-leader
  namespace: {{ .Release.Namespace }}
  {{- include "apwa.labels" . | nindent 2 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [apwa], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: apwa-leader
  namespace: {{ .Release.Namespace }}
  {{- include "apwa.labels" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: apwa-leader}
subjects: [{kind: ServiceAccount, name: apwa, namespace: {{ quote .Release.Namespace }}}]
