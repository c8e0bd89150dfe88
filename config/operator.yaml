# Generated from chart/templates/operator.yaml by `make generate`.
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
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: holdfast-operator
  namespace: holdfast-system
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: holdfast-operator}
  strategy:
    # A replica has a port on its node, so a new one cannot start beside an old one.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: holdfast-operator}
    spec:
      # It must run before any CNI does.
      hostNetwork: true
      enableServiceLinks: false
      serviceAccountName: holdfast-operator
      priorityClassName: system-cluster-critical
      terminationGracePeriodSeconds: 5
      nodeSelector:
        kubernetes.io/os: linux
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
        - --classless=true
        image: localhost/holdfast:0.1.0
        imagePullPolicy: IfNotPresent
        ports:
        - {name: metrics, containerPort: 9642}
        livenessProbe:
          httpGet: {path: /healthz, port: metrics}
          periodSeconds: 5
          timeoutSeconds: 4
        readinessProbe:
          httpGet: {path: /readyz, port: metrics}
          periodSeconds: 2
          timeoutSeconds: 4
        resources:
          requests:
            cpu: 20m
            memory: 64Mi
        env:
        - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
        - {name: HOLDFAST_LISTEN, value: "$(HOST_IP):9642"}
        - {name: HOLDFAST_LOG_FORMAT, value: text}
        - {name: HOLDFAST_LOG_LEVEL, value: info}
        securityContext:
          runAsNonRoot: true
          runAsUser: 65532
          runAsGroup: 65532
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          seccompProfile: {type: RuntimeDefault}
          capabilities: {drop: [ALL]}
