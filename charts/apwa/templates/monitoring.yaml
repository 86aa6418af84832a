{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: apwa
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (dict) .Values.monitoring.labels (include "apwa.labels" . | fromYaml).labels | toJson }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: apwa, app.kubernetes.io/instance: {{ quote .Release.Name }}}
  # Without honorLabels, Prometheus replaces each series' namespace with the operator's.
  endpoints: [{port: metrics, honorLabels: true}]
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: apwa
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (dict) .Values.monitoring.labels (include "apwa.labels" . | fromYaml).labels | toJson }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | replace "MAX_COST_PER_HOUR" (toJson .Values.monitoring.maxCostPerHour) | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.grafanaDashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: apwa-dashboard
  namespace: {{ .Release.Namespace }}
  {{- include "apwa.labels" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  apwa.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
