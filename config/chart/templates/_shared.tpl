{{- /* Whether this release has made the namespace holdfast-system. A lookup finds nothing in `helm template`. */}}
{{- define "holdfast.ownsSystem" -}}
{{- $owner := dig "metadata" "annotations" dict (lookup "v1" "Namespace" "" "holdfast-system") -}}
{{- if and (eq (get $owner "meta.helm.sh/release-name") .Release.Name) (eq (get $owner "meta.helm.sh/release-namespace") .Release.Namespace) }}true{{ end -}}
{{- end }}

{{- /* An install stays in holdfast-system if it is there already. Nothing is put into `default` unasked. */}}
{{- define "holdfast.namespace" -}}
{{- if .Values.namespaceOverride -}}
{{ .Values.namespaceOverride }}
{{- else if or (eq .Release.Namespace "default") (include "holdfast.ownsSystem" .) -}}
holdfast-system
{{- else -}}
{{ .Release.Namespace }}
{{- end -}}
{{- end }}

{{- /* Takes the root and the object's app.kubernetes.io/name. */}}
{{- define "holdfast.labels" -}}
{{- $root := index . 0 -}}
{{- $labels := dict
  "app.kubernetes.io/name" (index . 1)
  "app.kubernetes.io/instance" $root.Release.Name
  "app.kubernetes.io/version" $root.Chart.AppVersion
  "app.kubernetes.io/part-of" "holdfast"
  "app.kubernetes.io/managed-by" $root.Release.Service
  "helm.sh/chart" (printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" | trunc 63) -}}
{{- toYaml (merge $labels (index . 2 | default dict) ($root.Values.commonLabels | default dict)) -}}
{{- end }}

{{- /* The metadata of an object that is in no namespace. Takes the root and the object's name. */}}
{{- define "holdfast.clusterMetadata" -}}
name: {{ index . 1 }}
labels:
  {{- include "holdfast.labels" (append . dict) | nindent 2 }}
{{- end }}

{{- define "holdfast.metadata" -}}
{{ include "holdfast.clusterMetadata" . }}
namespace: {{ include "holdfast.namespace" (index . 0) }}
{{- end }}

{{- /* A pod template's metadata. Takes the root, the workload's name and its values. */}}
{{- define "holdfast.podMetadata" -}}
{{- $part := index . 2 -}}
labels:
  {{- include "holdfast.labels" (list (index . 0) (index . 1) $part.podLabels) | nindent 2 }}
{{- with $part.podAnnotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- /* The first of the two contexts, with the user's changes in the second. A null removes a field. */}}
{{- define "holdfast.securityContext" -}}
{{- $context := deepCopy (index . 0) -}}
{{- range $key, $value := index . 1 -}}
{{- $_ := set $context $key $value -}}
{{- if kindIs "invalid" $value }}{{ $_ = unset $context $key }}{{ end -}}
{{- end -}}
{{- toYaml $context -}}
{{- end }}

{{- /* Takes the root and the workload's values. */}}
{{- define "holdfast.pod" -}}
{{- $part := index . 1 -}}
# It must run before any CNI does.
hostNetwork: true
enableServiceLinks: false
nodeSelector:
  {{- toYaml (merge (dict "kubernetes.io/os" "linux") ($part.nodeSelector | default dict)) | nindent 2 }}
{{- with $part.podSecurityContext }}
securityContext:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with (index . 0).Values.image.pullSecrets }}
imagePullSecrets:
{{- range . }}
- name: {{ if kindIs "map" . }}{{ .name | quote }}{{ else }}{{ . | quote }}{{ end }}
{{- end }}
{{- end }}
{{- end }}

{{- define "holdfast.container" -}}
{{- $root := index . 0 -}}
{{- $part := index . 1 -}}
image: {{ $root.Values.image.repository }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}{{ with $root.Values.image.digest }}@{{ . }}{{ end }}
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
- {name: HOLDFAST_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
- {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
- {name: HOLDFAST_LISTEN, value: "$(HOST_IP):{{ $part.port }}"}
- {name: HOLDFAST_LOG_FORMAT, value: {{ $root.Values.log.format }}}
- {name: HOLDFAST_LOG_LEVEL, value: {{ $root.Values.log.level }}}
{{- with $root.Values.apiServer.host }}
- {name: KUBERNETES_SERVICE_HOST, value: {{ . | quote }}}
- {name: KUBERNETES_SERVICE_PORT, value: {{ $root.Values.apiServer.port | quote }}}
{{- end }}
{{- end }}

{{- /* Fails for a field that the cluster's definition lacks, because the API server would drop it without a word. Takes a path, a value and its schema. */}}
{{- define "holdfast.requireFields" }}
  {{- $path := index . 0 }}
  {{- $value := index . 1 }}
  {{- $schema := index . 2 }}
  {{- if and (kindIs "map" $value) $schema.properties }}
    {{- range $key, $field := $value }}
      {{- if not (hasKey $schema.properties $key) }}
        {{- fail (printf "%s.%s is newer than the cluster's CRDs. Upgrade without it first, which brings the CRDs, or apply them with kubectl" $path $key) }}
      {{- end }}
      {{- include "holdfast.requireFields" (list (printf "%s.%s" $path $key) $field (get $schema.properties $key)) }}
    {{- end }}
  {{- else if and (kindIs "slice" $value) (hasKey $schema "items") }}
    {{- range $value }}
      {{- include "holdfast.requireFields" (list $path . (get $schema "items")) }}
    {{- end }}
  {{- end }}
{{- end }}
