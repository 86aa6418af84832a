{{- /*
RBAC cannot grant access to an object's labels without its data. So the operator sends a dry run of a probe DataTable,
and the API server denies it exactly when a labeled object has the probed name. Without these policies, no Secret or
ConfigMap counts as labeled. See operator/controllers/access/opt-in.ts.

They are kept on uninstall: once a built-in paramKind loses its last binding, the API server stops watching that kind
until it restarts (https://github.com/kubernetes/kubernetes/issues/130887).
*/}}
{{- range $kind := list "Secret" "ConfigMap" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: apwa-{{ lower $kind }}-opt-in
  {{- include "apwa.labels" $ | nindent 2 }}
  annotations:
    {{- include "apwa.keep" $ | nindent 4 }}
spec:
  paramKind: {apiVersion: v1, kind: {{ $kind }}}
  matchConstraints:
    objectSelector: {matchLabels: {apwa.dev/probe-kind: {{ $kind }}}}
    resourceRules:
      - {apiGroups: [apwa.dev], apiVersions: ["*"], operations: [CREATE], resources: [datatables]}
  validations:
    - expression: params.metadata.name != object.metadata.annotations['apwa.dev/probe-name']
      message: The probed object has opted in.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: apwa-{{ lower $kind }}-opt-in
  {{- include "apwa.labels" $ | nindent 2 }}
  annotations:
    {{- include "apwa.keep" $ | nindent 4 }}
spec:
  policyName: apwa-{{ lower $kind }}-opt-in
  validationActions: [Deny]
  # With no namespace, the selector applies to the namespace of the probe.
  paramRef:
    selector: {matchLabels: {apwa.dev/allow-tables: "true"}}
    parameterNotFoundAction: Allow
{{- end }}
