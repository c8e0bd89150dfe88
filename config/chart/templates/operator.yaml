apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "holdfast.metadata" (list $ "holdfast-operator") | nindent 2 }}
  {{- with .Values.operator.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- $scalesItself := kindIs "invalid" .Values.operator.replicas }}
  {{- if $scalesItself }}
  # The operator sets `replicas`: to 2, or to 1 while only one node can run it.
  {{- else }}
  replicas: {{ .Values.operator.replicas }}
  {{- end }}
  selector:
    matchLabels: {app.kubernetes.io/name: holdfast-operator}
  strategy:
    # A replica has a port on its node, so a new one cannot start beside an old one.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      {{- include "holdfast.podMetadata" (list . "holdfast-operator" .Values.operator) | nindent 6 }}
    spec:
      {{- include "holdfast.pod" (list . .Values.operator) | nindent 6 }}
      serviceAccountName: holdfast-operator
      priorityClassName: {{ .Values.operator.priorityClassName | default "system-cluster-critical" }}
      terminationGracePeriodSeconds: 5
      tolerations:
      - {key: node-role.kubernetes.io/control-plane, operator: Exists}
      - {key: node-role.kubernetes.io/etcd, operator: Exists}
      - {key: CriticalAddonsOnly, operator: Exists}
      - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoSchedule}
      - {key: node.kubernetes.io/network-unavailable, operator: Exists}
      - {key: node.cilium.io/agent-not-ready, operator: Exists}
      - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists}
      # A node with no CNI stays not ready, and must not evict the operator.
      - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute}
      - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
      {{- with .Values.operator.tolerations }}
        {{- toYaml . | nindent 6 }}
      {{- end }}
      affinity:
        {{- $apart := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" (dict "app.kubernetes.io/name" "holdfast-operator")) }}
        {{- $affinity := dict "podAntiAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" (list $apart)) }}
        {{- toYaml (mergeOverwrite $affinity (.Values.operator.affinity | default dict)) | nindent 8 }}
      containers:
      - name: operator
        command: [/holdfast-operator]
        args:
        - --classless={{ .Values.operator.classless }}
        {{- range .Values.operator.extraClasses }}
        - --extra-class={{ . }}
        {{- end }}
        {{- include "holdfast.container" (list . .Values.operator) | nindent 8 }}
        {{- if $scalesItself }}
        - {name: HOLDFAST_SCALE, value: holdfast-operator}
        {{- end }}
        securityContext:
          {{- $context := dict
            "runAsNonRoot" true
            "runAsUser" 65532
            "runAsGroup" 65532
            "allowPrivilegeEscalation" false
            "readOnlyRootFilesystem" true
            "seccompProfile" (dict "type" "RuntimeDefault")
            "capabilities" (dict "drop" (list "ALL")) }}
          {{- include "holdfast.securityContext" (list $context .Values.operator.securityContext) | nindent 10 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "holdfast.metadata" (list $ "holdfast-operator") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: holdfast-operator}
