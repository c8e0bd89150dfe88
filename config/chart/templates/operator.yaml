apiVersion: apps/v1
kind: Deployment
metadata:
  name: holdfast-operator
  namespace: holdfast-system
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: holdfast-operator}
  strategy:
    # A replica has a port on its node, so a new one cannot start beside an old one.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: holdfast-operator}
    spec:
      {{- include "holdfast.pod" . | nindent 6 }}
      serviceAccountName: holdfast-operator
      priorityClassName: system-cluster-critical
      terminationGracePeriodSeconds: 5
      nodeSelector:
        {{- toYaml (merge (dict "kubernetes.io/os" "linux") .Values.operator.nodeSelector) | nindent 8 }}
      tolerations:
      - {key: node-role.kubernetes.io/control-plane, operator: Exists}
      - {key: CriticalAddonsOnly, operator: Exists}
      - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoSchedule}
      - {key: node.kubernetes.io/network-unavailable, operator: Exists}
      - {key: node.cilium.io/agent-not-ready, operator: Exists}
      - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists}
      # A node with no CNI stays not ready, and must not evict the operator.
      - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute}
      - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
          - topologyKey: kubernetes.io/hostname
            labelSelector:
              matchLabels: {app.kubernetes.io/name: holdfast-operator}
      containers:
      - name: operator
        command: [/holdfast-operator]
        args:
        - --classless={{ .Values.operator.classless }}
        {{- range .Values.operator.extraClasses }}
        - --extra-class={{ . }}
        {{- end }}
        {{- include "holdfast.container" (list . .Values.operator) | nindent 8 }}
        securityContext:
          runAsNonRoot: true
          runAsUser: 65532
          runAsGroup: 65532
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          seccompProfile: {type: RuntimeDefault}
          capabilities: {drop: [ALL]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: holdfast-operator
  namespace: holdfast-system
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: holdfast-operator}
