{{- $monitoring := .Values.monitoring | default dict }}
{{- $labels := include "holdfast.labels" (list . "holdfast" $monitoring.labels) }}
{{- if $monitoring.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: holdfast
  namespace: {{ include "holdfast.namespace" . }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  selector:
    matchExpressions:
    - {key: app.kubernetes.io/name, operator: In, values: [holdfast-agent, holdfast-operator]}
  podMetricsEndpoints:
  - port: metrics
{{- end }}
{{- if $monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: holdfast
  namespace: {{ include "holdfast.namespace" . }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "holdfast-system" (include "holdfast.namespace" .) | nindent 2 }}
{{- end }}
