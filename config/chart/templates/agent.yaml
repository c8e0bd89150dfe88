apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "holdfast.metadata" (list $ "holdfast-agent") | nindent 2 }}
  {{- with .Values.agent.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: holdfast-agent}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1}
  minReadySeconds: 2
  template:
    metadata:
      {{- include "holdfast.podMetadata" (list . "holdfast-agent" .Values.agent) | nindent 6 }}
    spec:
      {{- include "holdfast.pod" (list . .Values.agent) | nindent 6 }}
      serviceAccountName: holdfast-agent
      priorityClassName: {{ .Values.agent.priorityClassName | default "system-node-critical" }}
      terminationGracePeriodSeconds: 5
      tolerations:
        {{- toYaml (.Values.agent.tolerations | default (list (dict "operator" "Exists"))) | nindent 6 }}
      {{- with .Values.agent.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      volumes:
      - name: state
        hostPath: {path: {{ .Values.agent.stateDir }}, type: DirectoryOrCreate}
      {{- $ciliumRunPath := ternary "/var/run/cilium" .Values.agent.ciliumRunPath (kindIs "invalid" .Values.agent.ciliumRunPath) }}
      {{- with $ciliumRunPath }}
      - name: cilium
        hostPath: {path: {{ . }}, type: DirectoryOrCreate}
      {{- end }}
      containers:
      - name: agent
        command: [/holdfast-agent, --state-dir=/state, "--cilium-health=127.0.0.1:{{ .Values.agent.ciliumHealthPort | default 9879 }}", "--proxy-health={{ .Values.agent.proxyHealth | default "auto" }}"{{ with .Values.agent.replicationPort }}, "--replication-port={{ . }}"{{ end }}]
        {{- include "holdfast.container" (list . .Values.agent) | nindent 8 }}
        volumeMounts:
        - {name: state, mountPath: /state}
        {{- if $ciliumRunPath }}
        - {name: cilium, mountPath: /var/run/cilium, readOnly: true}
        {{- end }}
        securityContext:
          # Kubernetes gives added capabilities to root only. SELinux lets no ordinary container write to a host directory.
          {{- $context := dict
            "runAsUser" 0
            "allowPrivilegeEscalation" false
            "readOnlyRootFilesystem" true
            "seccompProfile" (dict "type" "RuntimeDefault")
            "seLinuxOptions" (dict "type" "spc_t" "level" "s0")
            "capabilities" (dict "drop" (list "ALL") "add" (list "NET_ADMIN" "NET_RAW")) }}
          {{- $context = include "holdfast.securityContext" (list $context .Values.agent.securityContext) | fromYaml }}
          {{- $added := dig "capabilities" "add" list $context }}
          {{- if or $context.runAsNonRoot (not (or $context.privileged (and (has "NET_ADMIN" $added) (has "NET_RAW" $added)))) }}
            {{- fail "agent.securityContext: the agent must run as root, with NET_ADMIN and NET_RAW in capabilities.add" }}
          {{- end }}
          {{- toYaml $context | nindent 10 }}
