# Default: the release's namespace. If that is `default`, or if the release has made holdfast-system, it is holdfast-system.
namespaceOverride: ""
# Whether the chart makes the namespace. By default it makes holdfast-system if that does not exist, and no other.
createNamespace:
# Labels for every object.
commonLabels: {}

# VipPools and BgpPeers to make, each a name with its spec. For example:
#   pools:
#     lan: {addresses: [192.0.2.64/27]}
pools: {}
bgpPeers: {}

# RBAC subjects that may read Holdfast's objects, so that `kubectl holdfast explain` shows them their addresses. For example:
#   - {kind: Group, name: system:authenticated, apiGroup: rbac.authorization.k8s.io}
viewers: []

# These need the Prometheus Operator.
monitoring:
  podMonitor: false
  rules: false
  # Labels by which your Prometheus selects the two.
  labels: {}

image:
  # Without a tag.
  repository: localhost/holdfast
  # Default: the chart's appVersion.
  tag: ""
  # As sha256:..., which overrules the tag.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# An address of the Kubernetes API, for clusters whose `kubernetes` Service does not work until the CNI is up.
# It is used until the programs have learned the API servers' own addresses.
apiServer:
  host: ""
  port: 6443

log:
  format: text
  level: info

# Confine each agent to its own node with a ValidatingAdmissionPolicy.
admissionPolicy: true

operator:
  # Default: the operator keeps itself at 2, or at 1 while only one node can run it.
  replicas:
  # Serve LoadBalancer Services that name no loadBalancerClass.
  classless: true
  # Classes to serve beside holdfast.dev/vip.
  extraClasses: []
  # Health and metrics, on the node's IP.
  port: 9642
  nodeSelector: {}
  # Added to those for control-plane and etcd nodes, and for nodes that have no CNI yet.
  tolerations: []
  affinity: {}
  priorityClassName: system-cluster-critical
  # For the Deployment, and for its pods.
  annotations: {}
  podAnnotations: {}
  podLabels: {}
  podSecurityContext: {}
  # Each field replaces that of the container's own security context.
  securityContext: {}
  resources:
    requests: {cpu: 20m, memory: 64Mi}

agent:
  # Health and metrics, on the node's IP.
  port: 9641
  # Cilium's healthPort. It is asked only on nodes that have Cilium.
  ciliumHealthPort: 9879
  # Cilium's daemon.runPath, which has the socket from which its mode is read. With "" only its ConfigMap is read.
  ciliumRunPath: /var/run/cilium
  # Where the service proxy's health is checked. "auto" finds kube-proxy and Cilium. For another proxy, give the
  # IP:PORT at which it serves /livez or /healthz, or "off".
  proxyHealth: auto
  # The TCP port on which agents send each other connections. It is open only while a pool has connections.replicate.
  replicationPort: 9643
  # On the node. The control plane's static pod must use the same one.
  stateDir: /var/lib/holdfast
  # Whether agents may read pods, namespaces, Calico's IPPools and CiliumNodes, which egress for selected pods needs.
  readPods: true
  # The Secrets with BGP passwords that agents may read, besides those that `bgpPeers` names.
  passwordSecrets: []
  # true lets agents read every Secret of their namespace, and false none. By default they read only the passwords,
  # except in holdfast-system while `passwordSecrets` is empty.
  readSecrets:
  nodeSelector: {}
  # With none, every taint is tolerated. If you list any, include those of your control-plane nodes.
  tolerations: []
  affinity: {}
  priorityClassName: system-node-critical
  # For the DaemonSet, and for its pods.
  annotations: {}
  podAnnotations: {}
  podLabels: {}
  podSecurityContext: {}
  # Each field replaces that of the container's own security context. That is root, with only NET_ADMIN and NET_RAW, and
  # the SELinux type spc_t.
  securityContext: {}
  # Set no CPU limit: a throttled agent is slow to take over.
  resources:
    requests: {cpu: 50m, memory: 32Mi}
