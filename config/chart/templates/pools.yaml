{{- range $kind, $objects := dict "VipPool" .Values.pools "BgpPeer" .Values.bgpPeers }}
{{- $stored := dict }}
{{- if $objects }}
  {{- $stored = lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" (printf "%ss.holdfast.dev" (lower $kind)) }}
{{- end }}
{{- range $name, $spec := $objects }}
{{- if $stored }}
  {{- include "holdfast.requireFields" (list (printf "%s %s: spec" $kind $name) $spec (first $stored.spec.versions).schema.openAPIV3Schema.properties.spec) }}
{{- end }}
---
apiVersion: holdfast.dev/v1alpha1
kind: {{ $kind }}
metadata:
  name: {{ $name | quote }}
  labels:
    {{- include "holdfast.labels" (list $ "holdfast" dict) | nindent 4 }}
spec:
  {{- toYaml $spec | nindent 2 }}
{{- end }}
{{- end }}
