image:
  repository: localhost/holdfast
  # Default: the chart's appVersion.
  tag: ""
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
  replicas: 2
  # Serve LoadBalancer Services that name no loadBalancerClass.
  classless: true
  # Classes to serve beside holdfast.dev/vip.
  extraClasses: []
  # Health and metrics, on the node's IP.
  port: 9642
  nodeSelector: {}
  resources:
    requests: {cpu: 20m, memory: 64Mi}

agent:
  # Health and metrics, on the node's IP.
  port: 9641
  # Cilium's healthPort. It is asked only on nodes that have Cilium.
  ciliumHealthPort: 9879
  # Where the service proxy's health is checked. "auto" finds kube-proxy and Cilium. For another proxy, give the
  # IP:PORT at which it serves /livez or /healthz, or "off".
  proxyHealth: auto
  # On the node. The control plane's static pod must use the same one.
  stateDir: /var/lib/holdfast
  nodeSelector: {}
  # Set no CPU limit: a throttled agent is slow to take over.
  resources:
    requests: {cpu: 50m, memory: 32Mi}
