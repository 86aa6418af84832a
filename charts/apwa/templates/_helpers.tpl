{{- define "apwa.selector" -}}
app.kubernetes.io/name: apwa
app.kubernetes.io/component: operator
{{- end }}

{{/* Names are fixed because a cluster has one operator, and the CLI finds it by name. */}}
{{- define "apwa.labels" -}}
labels:
  app.kubernetes.io/name: apwa
  app.kubernetes.io/instance: {{ .Release.Name }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "apwa.keep" -}}
helm.sh/resource-policy: keep
argocd.argoproj.io/sync-options: Delete=false,Prune=false
{{- end }}

{{- define "apwa.isOpenShift" -}}
{{- $platform := .Values.platform | default "Auto" }}
{{- or (eq $platform "OpenShift") (and (eq $platform "Auto") (.Capabilities.APIVersions.Has "security.openshift.io/v1")) }}
{{- end }}
