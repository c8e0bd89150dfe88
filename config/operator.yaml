# Generated from chart/templates/operator.yaml by `make generate`.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: holdfast-operator
  labels:
    app.kubernetes.io/instance: holdfast
    app.kubernetes.io/name: holdfast-operator
    app.kubernetes.io/part-of: holdfast
    app.kubernetes.io/version: 0.2.0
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
  labels:
    app.kubernetes.io/instance: holdfast
    app.kubernetes.io/name: holdfast-operator
    app.kubernetes.io/part-of: holdfast
    app.kubernetes.io/version: 0.2.0
  namespace: holdfast-system
spec:
  # The operator sets `replicas`: to 2, or to 1 while only one node can run it.
  selector:
    matchLabels: {app.kubernetes.io/name: holdfast-operator}
  strategy:
    # A replica has a port on its node, so a new one cannot start beside an old one.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: holdfast
        app.kubernetes.io/name: holdfast-operator
        app.kubernetes.io/part-of: holdfast
        app.kubernetes.io/version: 0.2.0
    spec:
      # It must run before any CNI does.
      hostNetwork: true
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      serviceAccountName: holdfast-operator
      priorityClassName: system-cluster-critical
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
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
          - labelSelector:
              matchLabels:
                app.kubernetes.io/name: holdfast-operator
            topologyKey: kubernetes.io/hostname
      containers:
      - name: operator
        command: [/holdfast-operator]
        args:
        - --classless=true
        image: localhost/holdfast:0.2.0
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
        - {name: HOLDFAST_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
        - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
        - {name: HOLDFAST_LISTEN, value: "$(HOST_IP):9642"}
        - {name: HOLDFAST_LOG_FORMAT, value: text}
        - {name: HOLDFAST_LOG_LEVEL, value: info}
        - {name: HOLDFAST_SCALE, value: holdfast-operator}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
          runAsGroup: 65532
          runAsNonRoot: true
          runAsUser: 65532
          seccompProfile:
            type: RuntimeDefault
