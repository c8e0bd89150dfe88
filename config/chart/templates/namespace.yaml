{{- $name := include "holdfast.namespace" . }}
{{- $create := .Values.createNamespace }}
{{- if kindIs "invalid" $create }}
  {{- $create = eq $name "holdfast-system" }}
  {{- /* In a cluster, Helm would refuse a namespace that someone else has made, or that --create-namespace is about to. */}}
  {{- if and $create (lookup "v1" "Namespace" "" "kube-system") (not (include "holdfast.ownsSystem" .)) }}
    {{- $create = and (ne $name .Release.Namespace) (not (lookup "v1" "Namespace" "" $name)) }}
  {{- end }}
{{- end }}
{{- if $create }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $name }}
  labels:
    # Host networking, a host path and NET_ADMIN are beyond the baseline level of Pod Security.
    {{- include "holdfast.labels" (list . "holdfast" (dict "pod-security.kubernetes.io/enforce" "privileged")) | nindent 4 }}
{{- end }}
