# Generated from chart/templates/agent.yaml by `make generate`.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: holdfast-agent
  labels:
    app.kubernetes.io/instance: holdfast
    app.kubernetes.io/name: holdfast-agent
    app.kubernetes.io/part-of: holdfast
    app.kubernetes.io/version: 0.2.0
  namespace: holdfast-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: holdfast-agent}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1}
  minReadySeconds: 2
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: holdfast
        app.kubernetes.io/name: holdfast-agent
        app.kubernetes.io/part-of: holdfast
        app.kubernetes.io/version: 0.2.0
    spec:
      # It must run before any CNI does.
      hostNetwork: true
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      serviceAccountName: holdfast-agent
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 5
      tolerations:
      - operator: Exists
      volumes:
      - name: state
        hostPath: {path: /var/lib/holdfast, type: DirectoryOrCreate}
      - name: cilium
        hostPath: {path: /var/run/cilium, type: DirectoryOrCreate}
      containers:
      - name: agent
        command: [/holdfast-agent, --state-dir=/state, "--cilium-health=127.0.0.1:9879", "--proxy-health=auto", "--replication-port=9643"]
        image: localhost/holdfast:0.2.0
        imagePullPolicy: IfNotPresent
        ports:
        - {name: metrics, containerPort: 9641}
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
            cpu: 50m
            memory: 32Mi
        env:
        - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: HOLDFAST_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
        - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
        - {name: HOLDFAST_LISTEN, value: "$(HOST_IP):9641"}
        - {name: HOLDFAST_LOG_FORMAT, value: text}
        - {name: HOLDFAST_LOG_LEVEL, value: info}
        volumeMounts:
        - {name: state, mountPath: /state}
        - {name: cilium, mountPath: /var/run/cilium, readOnly: true}
        securityContext:
          # Kubernetes gives added capabilities to root only. SELinux lets no ordinary container write to a host directory.
          allowPrivilegeEscalation: false
          capabilities:
            add:
            - NET_ADMIN
            - NET_RAW
            drop:
            - ALL
          readOnlyRootFilesystem: true
          runAsUser: 0
          seLinuxOptions:
            level: s0
            type: spc_t
          seccompProfile:
            type: RuntimeDefault
