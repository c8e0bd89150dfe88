{{- range $kind, $objects := dict "VipPool" .Values.pools "BgpPeer" .Values.bgpPeers }}
{{- range $name, $spec := $objects }}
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
