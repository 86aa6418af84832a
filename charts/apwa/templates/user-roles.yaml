{{- /* Permission to create a token for the ServiceAccount named after a role grants access to the namespace's rows. */}}
{{- $write := list "create" "update" "patch" "delete" "deletecollection" }}
# The stock view role is denied Secrets, so it gets objects and their status but no rows.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: apwa-status-viewer
  {{- include "apwa.labels" . | nindent 2 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [apwa.dev]
    resources: [models, datatables, subtasktemplates, capabilities, agentjobs, workflowgraphs]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: apwa-viewer
  {{- include "apwa.labels" . | nindent 2 }}
rules:
  - apiGroups: [apwa.dev]
    resources: [models, datatables, subtasktemplates, capabilities, agentjobs, workflowgraphs]
    verbs: [get, list, watch]
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [apwa-viewer], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: apwa-editor
  {{- include "apwa.labels" . | nindent 2 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - {apiGroups: [apwa.dev], resources: [models, capabilities], verbs: [get, list, watch]}
  - apiGroups: [apwa.dev]
    resources: [datatables, subtasktemplates, agentjobs, workflowgraphs]
    verbs: {{ concat (list "get" "list" "watch") $write | toJson }}
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [apwa-viewer, apwa-editor], verbs: [create]}
---
# Models and Capabilities can send a Secret to a URL, so editing jobs does not include editing them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: apwa-integrator
  {{- include "apwa.labels" . | nindent 2 }}
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - apiGroups: [apwa.dev]
    resources: [models, capabilities]
    verbs: {{ concat (list "get" "list" "watch") $write | toJson }}
