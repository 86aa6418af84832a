{{- /* The CRDs are templates, because Helm never upgrades a chart's crds/ directory. */}}
{{- range $path, $_ := .Files.Glob "files/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- $annotations := include "apwa.keep" $ | fromYaml }}
{{- $_ := set $annotations "apwa.dev/operator-namespace" $.Release.Namespace }}
{{- $_ := set $crd.metadata "annotations" $annotations }}
---
{{ toYaml $crd }}
{{- end }}
