apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: holdfast-agent
  namespace: holdfast-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: holdfast-agent}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1}
  minReadySeconds: 2
  template:
    metadata:
      labels: {app.kubernetes.io/name: holdfast-agent}
    spec:
      {{- include "holdfast.pod" . | nindent 6 }}
      serviceAccountName: holdfast-agent
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 5
      nodeSelector:
        {{- toYaml (merge (dict "kubernetes.io/os" "linux") .Values.agent.nodeSelector) | nindent 8 }}
      tolerations:
      - operator: Exists
      volumes:
      - name: state
        hostPath: {path: {{ .Values.agent.stateDir }}, type: DirectoryOrCreate}
      containers:
      - name: agent
        command: [/holdfast-agent, --state-dir=/state, "--cilium-health=127.0.0.1:{{ .Values.agent.ciliumHealthPort | default 9879 }}", "--proxy-health={{ .Values.agent.proxyHealth | default "auto" }}"]
        {{- include "holdfast.container" (list . .Values.agent) | nindent 8 }}
        volumeMounts:
        - {name: state, mountPath: /state}
        securityContext:
          # Kubernetes gives added capabilities to root only.
          runAsUser: 0
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          seccompProfile: {type: RuntimeDefault}
          capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW]}
