{{- define "holdfast.pod" -}}
# It must run before any CNI does.
hostNetwork: true
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
{{- range . }}
- name: {{ . | quote }}
{{- end }}
{{- end }}
{{- end }}

{{- define "holdfast.container" -}}
{{- $root := index . 0 -}}
{{- $part := index . 1 -}}
image: {{ $root.Values.image.repository }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
ports:
- {name: metrics, containerPort: {{ $part.port }}}
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 4
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 4
resources:
  {{- toYaml $part.resources | nindent 2 }}
env:
- {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
- {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
- {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
- {name: HOLDFAST_LISTEN, value: "$(HOST_IP):{{ $part.port }}"}
- {name: HOLDFAST_LOG_FORMAT, value: {{ $root.Values.log.format }}}
- {name: HOLDFAST_LOG_LEVEL, value: {{ $root.Values.log.level }}}
{{- with $root.Values.apiServer.host }}
- {name: KUBERNETES_SERVICE_HOST, value: {{ . | quote }}}
- {name: KUBERNETES_SERVICE_PORT, value: {{ $root.Values.apiServer.port | quote }}}
{{- end }}
{{- end }}
