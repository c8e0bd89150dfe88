# Generated from crds/src by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    holdfast.dev/version: "0.2.0"
  name: vipnodes.holdfast.dev
spec:
  group: holdfast.dev
  names:
    categories:
    - holdfast
    kind: VipNode
    plural: vipnodes
    shortNames:
    - vn
    singular: vipnode
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.links[0].name
      name: Link
      type: string
    - jsonPath: .spec.links[0].mac
      name: MAC
      type: string
    - jsonPath: .spec.links[0].subnets
      name: Subnets
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: An agent's report of the links of its node, after which it is named.
        properties:
          spec:
            description: The node's links, as its agent finds them.
            properties:
              avoidanceError:
                description: Why this node cannot keep connections away from the pods of a dead node.
                nullable: true
                type: string
              avoidedNodes:
                description: The nodes whose pods get no new connections from this one.
                items:
                  description: A node to whose pods this one sends no new connections.
                  properties:
                    cause:
                      description: |-
                        `Silent`: it has stopped answering pings. `Unsteady`: it answers again, but keeps falling
                        silent.
                      enum:
                      - Silent
                      - Unsteady
                      type: string
                    node:
                      description: The other node.
                      type: string
                  required:
                  - cause
                  - node
                  type: object
                maxItems: 256
                type: array
              cilium:
                description: |-
                  Whether the node's Cilium agent answers its health check. `Absent`: the node has no link
                  `cilium_host`.
                enum:
                - Running
                - Stopped
                - Absent
                - null
                nullable: true
                type: string
              ciliumMode:
                description: |-
                  The mode that the node's Cilium agent last reported. The field is absent if its socket cannot
                  be read.
                nullable: true
                properties:
                  bpfHostRouting:
                    description: Pods' packets do not pass nftables.
                    type: boolean
                  bpfMasquerade:
                    description: Cilium picks the source of pods' packets among the addresses of the link.
                    type: boolean
                  egressGateway:
                    description: Cilium follows CiliumEgressGatewayPolicies.
                    type: boolean
                  keepsConnections:
                    description: >-
                      The load balancer uses DSR and Maglev, so any node can carry on a TCP
                      connection.
                    type: boolean
                  loadBalancer:
                    description: Cilium forwards Services' traffic, whether or not kube-proxy runs too.
                    type: boolean
                type: object
              controlPlaneAddresses:
                description: >-
                  The control plane's addresses that the node may hold. Other nodes learn them
                  from here.
                items:
                  maxLength: 45
                  type: string
                  x-kubernetes-validations:
                  - message: must be an IPv4 or IPv6 address
                    rule: isIP(self)
                maxItems: 256
                type: array
              drill:
                description: What the node has found out in the drill that is running.
                nullable: true
                properties:
                  arrived:
                    description: The plugin's packets have reached the node's link since the address last moved.
                    type: boolean
                  delivered:
                    description: They have passed its kernel too.
                    type: boolean
                  error:
                    description: Why the agent cannot answer the plugin.
                    nullable: true
                    type: string
                  id:
                    description: The `id` of the drill.
                    type: string
                  strictPaths:
                    description: The link has a strict reverse-path filter.
                    type: boolean
                  survey:
                    description: Who answers on the link. With BGP there is no survey.
                    nullable: true
                    properties:
                      nodes:
                        description: The next few nodes by name.
                        items:
                          properties:
                            answered:
                              default: []
                              description: The questions that it has answered.
                              items:
                                enum:
                                - Echo
                                - Notice
                                - Arp
                                - ArpFromAddress
                                - EchoFromAddress
                                type: string
                              type: array
                            host:
                              description: A router's address or a node's name.
                              type: string
                            unanswered:
                              default: []
                              description: The questions that it has been asked several times in vain.
                              items:
                                enum:
                                - Echo
                                - Notice
                                - Arp
                                - ArpFromAddress
                                - EchoFromAddress
                                type: string
                              type: array
                          required:
                          - host
                          type: object
                        type: array
                      passedFrom:
                        description: The nodes from which a packet with another host's source address has arrived.
                        items:
                          type: string
                        type: array
                      routers:
                        description: The link's routers.
                        items:
                          properties:
                            answered:
                              default: []
                              description: The questions that it has answered.
                              items:
                                enum:
                                - Echo
                                - Notice
                                - Arp
                                - ArpFromAddress
                                - EchoFromAddress
                                type: string
                              type: array
                            host:
                              description: A router's address or a node's name.
                              type: string
                            unanswered:
                              default: []
                              description: The questions that it has been asked several times in vain.
                              items:
                                enum:
                                - Echo
                                - Notice
                                - Arp
                                - ArpFromAddress
                                - EchoFromAddress
                                type: string
                              type: array
                          required:
                          - host
                          type: object
                        type: array
                    type: object
                type: object
              echoBlocked:
                description: The nodes that answer this one's ARP or NDP but not its echoes.
                items:
                  type: string
                maxItems: 256
                type: array
              egress:
                description: |-
                  One entry for each address that selects pods, once the agent has read the node's pods. A
                  full list leaves out addresses that select none of those pods.
                items:
                  description: What one node does for an address that selects pods.
                  properties:
                    address:
                      description: The address.
                      maxLength: 45
                      type: string
                      x-kubernetes-validations:
                      - message: must be an IPv4 or IPv6 address
                        rule: isIP(self)
                    error:
                      description: Why those pods' traffic does not leave with it.
                      nullable: true
                      type: string
                    overriddenBy:
                      description: An address that comes first, and takes some of the same traffic.
                      maxLength: 45
                      nullable: true
                      type: string
                      x-kubernetes-validations:
                      - message: must be an IPv4 or IPv6 address
                        rule: isIP(self)
                    pods:
                      description: How many of the node's pods it selects.
                      format: uint32
                      minimum: 0.0
                      type: integer
                  required:
                  - address
                  type: object
                maxItems: 1024
                type: array
              fallbackHostPorts:
                description: |-
                  The same beside any other proxy, where the ports get only the connections that a Service
                  turns away.
                items:
                  properties:
                    port:
                      description: The port number.
                      format: uint16
                      maximum: 65535.0
                      minimum: 0.0
                      type: integer
                    protocol:
                      default: TCP
                      description: The protocol.
                      enum:
                      - TCP
                      - UDP
                      - SCTP
                      type: string
                  required:
                  - port
                  type: object
                maxItems: 256
                type: array
              findings:
                description: |-
                  The node's settings that would keep some kind of address from working. An assignment that
                  one of them affects has it as a condition.
                items:
                  properties:
                    affects:
                      description: |-
                        The addresses that it affects. `Layer2`: all that are announced by ARP or NDP. `Services`:
                        those of them that belong to Services. `Gateway`: those whose pool has `gateways`.
                        `LoadBalance`: the control plane's, with `loadBalance`. `Draining`: those that a former
                        holder is draining, or that are spread. `Replication`: those that clients connect to, if their pool has
                        `connections.replicate`. `Egress`: those with which agents send pods' traffic out.
                        `RoutingTable`: those of that mode. `Vlan`: those on the VLAN of `link`.
                      enum:
                      - Layer2
                      - Services
                      - Gateway
                      - LoadBalance
                      - Draining
                      - Replication
                      - Egress
                      - RoutingTable
                      - Vlan
                      type: string
                    blocksTraffic:
                      description: Whether clients go unserved. If not, only a feature is lost.
                      type: boolean
                    family:
                      description: "Only addresses of this family are affected. Default: both."
                      enum:
                      - IPv4
                      - IPv6
                      - null
                      nullable: true
                      type: string
                    link:
                      description: "Only addresses on this link are affected. Default: any link."
                      nullable: true
                      type: string
                    message:
                      description: The cause, and the command that cures it.
                      type: string
                  required:
                  - affects
                  - message
                  type: object
                maxItems: 256
                type: array
              firstOnLink:
                description: |-
                  Holdfast's addresses that come first in their family on their link. Cilium takes the first
                  for the source of a policy that has no `egressIP`.
                items:
                  maxLength: 45
                  type: string
                  x-kubernetes-validations:
                  - message: must be an IPv4 or IPv6 address
                    rule: isIP(self)
                maxItems: 256
                type: array
              heedsHandovers:
                description: The agent heeds the annotation `holdfast.dev/handed-over` on its Node.
                type: boolean
              hostPorts:
                description: |-
                  The ports that pods have as `hostPort` on every address of the node. The ports are listed
                  only beside kube-proxy in nftables mode, where they can take a Service's connections.
                items:
                  properties:
                    port:
                      description: The port number.
                      format: uint16
                      maximum: 65535.0
                      minimum: 0.0
                      type: integer
                    protocol:
                      default: TCP
                      description: The protocol.
                      enum:
                      - TCP
                      - UDP
                      - SCTP
                      type: string
                  required:
                  - port
                  type: object
                maxItems: 256
                type: array
              ipvs:
                description: kube-proxy runs in IPVS mode.
                type: boolean
              kubeVipTables:
                description: >-
                  The nftables tables that kube-vip has made for egress, each as its family and
                  name.
                items:
                  type: string
                maxItems: 256
                type: array
              labelError:
                description: Why the API server refuses the agent's changes to its Node's labels.
                nullable: true
                type: string
              leaseError:
                description: |-
                  When and why the API server last refused the agent's Lease. A change here shows that the
                  agent is alive.
                nullable: true
                type: string
              leases:
                description: The answers to `status.leaseRequests`.
                items:
                  properties:
                    address:
                      description: The address that has been leased.
                      maxLength: 45
                      nullable: true
                      type: string
                      x-kubernetes-validations:
                      - message: must be an IPv4 or IPv6 address
                        rule: isIP(self)
                    error:
                      description: Why there is none yet.
                      nullable: true
                      type: string
                    serial:
                      description: The request's number.
                      format: int64
                      type: integer
                  required:
                  - serial
                  type: object
                maxItems: 64
                type: array
              links:
                description: The Ethernet links on which the node can announce addresses.
                items:
                  properties:
                    addresses:
                      description: >-
                        The node's addresses on it, with their prefix lengths. Holdfast's own are left
                        out.
                      items:
                        type: string
                      maxItems: 256
                      type: array
                    altNames:
                      description: The link's alternative names.
                      items:
                        type: string
                      maxItems: 256
                      type: array
                    carrier:
                      description: Whether it is up and has carrier.
                      type: boolean
                    defaultRoutes:
                      description: The families whose default route leaves by it.
                      items:
                        description: An IP family, spelled as in a Service's `ipFamilies`.
                        enum:
                        - IPv4
                        - IPv6
                        type: string
                      maxItems: 2
                      type: array
                    ipv6Disabled:
                      description: Whether IPv6 is switched off on it.
                      type: boolean
                    mac:
                      description: The link's hardware address.
                      pattern: ^[0-9a-f]{2}(:[0-9a-f]{2}){5}$
                      type: string
                    mtu:
                      description: The link's MTU.
                      format: uint32
                      minimum: 0.0
                      nullable: true
                      type: integer
                    name:
                      description: The link's name.
                      type: string
                    otherMacs:
                      description: |-
                        The other hardware addresses that its frames may come from, which are those of a bond's
                        ports.
                      items:
                        pattern: ^[0-9a-f]{2}(:[0-9a-f]{2}){5}$
                        type: string
                      maxItems: 256
                      type: array
                    routers:
                      description: The routers that the node uses on it.
                      items:
                        type: string
                      maxItems: 256
                      type: array
                    subnets:
                      description: The subnets that it reaches directly.
                      items:
                        type: string
                      maxItems: 256
                      type: array
                  required:
                  - carrier
                  - mac
                  - name
                  type: object
                maxItems: 256
                type: array
              listeners:
                description: |-
                  The ports on which the node's programs listen, while it is the only node. No Service gets
                  them on the node's own address.
                items:
                  description: A port on which a program of the node listens.
                  properties:
                    address:
                      description: "The only address at which it listens. Default: all."
                      maxLength: 45
                      nullable: true
                      type: string
                      x-kubernetes-validations:
                      - message: must be an IPv4 or IPv6 address
                        rule: isIP(self)
                    port:
                      description: The port.
                      properties:
                        port:
                          description: The port number.
                          format: uint16
                          maximum: 65535.0
                          minimum: 0.0
                          type: integer
                        protocol:
                          default: TCP
                          description: The protocol.
                          enum:
                          - TCP
                          - UDP
                          - SCTP
                          type: string
                      required:
                      - port
                      type: object
                  required:
                  - port
                  type: object
                maxItems: 256
                type: array
              longestSilences:
                description: |-
                  For each link, the longest silence of the last day after which a holder answered again.
                  Silences of more than three seconds count as failures, and are left out.
                items:
                  properties:
                    length:
                      description: The time between two of its answers.
                      maxLength: 24
                      pattern: ^([0-9]{1,6}(\.[0-9]{1,3})?(ms|s|m|h)){1,3}$
                      type: string
                    link:
                      description: The link's name.
                      type: string
                    node:
                      description: The node that was silent.
                      type: string
                  required:
                  - length
                  - link
                  - node
                  type: object
                maxItems: 256
                type: array
              loopbackAddresses:
                description: |-
                  The addresses that other programs have put on `lo`. A Service gets one only by asking for
                  it.
                items:
                  maxLength: 45
                  type: string
                  x-kubernetes-validations:
                  - message: must be an IPv4 or IPv6 address
                    rule: isIP(self)
                maxItems: 256
                type: array
              peerings:
                description: The node's BGP sessions.
                items:
                  description: One node's session with one router.
                  properties:
                    bfd:
                      description: "With BFD: whether that session is up."
                      nullable: true
                      type: boolean
                    established:
                      description: Whether the session is up.
                      type: boolean
                    families:
                      description: "`IPv4` and `IPv6`, if the router takes the family and the node has a next hop for it."
                      items:
                        type: string
                      maxItems: 2
                      type: array
                    lastError:
                      description: Why the session last failed or ended.
                      type: string
                    peer:
                      description: The BgpPeer's name.
                      type: string
                  required:
                  - established
                  - peer
                  type: object
                maxItems: 256
                type: array
              reach:
                description: Who answers the node, on each link where it has had a part in an address.
                items:
                  properties:
                    answeringRouters:
                      description: The routers that answer the node's pings, ARP or NDP.
                      items:
                        type: string
                      maxItems: 256
                      type: array
                    isolated:
                      description: No router and no node answers at all.
                      type: boolean
                    link:
                      description: The link's name.
                      type: string
                    silentMacs:
                      description: |-
                        The hardware addresses of the nodes that have stopped answering. A node stays here until it
                        answers again, even if the two no longer share a plan.
                      items:
                        pattern: ^[0-9a-f]{2}(:[0-9a-f]{2}){5}$
                        type: string
                      maxItems: 256
                      type: array
                    silentRouters:
                      description: The routers that do not.
                      items:
                        type: string
                      maxItems: 256
                      type: array
                  required:
                  - link
                  type: object
                maxItems: 256
                type: array
              replication:
                description: |-
                  The node's end of the replication channel, which is there while the node is in the plan of
                  an address whose connections are replicated.
                nullable: true
                properties:
                  error:
                    description: Why the node can neither send nor receive.
                    nullable: true
                    type: string
                  failures:
                    description: The nodes to which it cannot send.
                    items:
                      properties:
                        message:
                          description: What has failed.
                          type: string
                        node:
                          description: The other node.
                          type: string
                      required:
                      - message
                      - node
                      type: object
                    maxItems: 256
                    type: array
                  overflowed:
                    description: |-
                      Whether it has had to leave connections out in the last five minutes, because a queue or its
                      table was full.
                    type: boolean
                  port:
                    default: 0
                    description: The TCP port on which it listens.
                    format: uint16
                    maximum: 65535.0
                    minimum: 0.0
                    type: integer
                  publicKey:
                    default: ""
                    description: |-
                      The agent's Ed25519 key, as a SubjectPublicKeyInfo in Base64. The key is empty if the agent
                      has none.
                    maxLength: 128
                    type: string
                type: object
              serviceProxy:
                description: |-
                  What forwards Services' traffic on the node. `Other`: no health endpoint answers, and
                  nothing shows that forwarding is broken. `Failing`: a health check fails. `Absent`: none
                  answers, and nor does a cluster IP.
                enum:
                - KubeProxy
                - Cilium
                - Other
                - Failing
                - Absent
                - null
                nullable: true
                type: string
              silentNodes:
                description: The nodes that this one monitors, and that do not answer.
                items:
                  type: string
                maxItems: 256
                type: array
              spreads:
                description: The agent knows `connections.spread`.
                type: boolean
              stateDirError:
                description: Why the agent cannot write to its state directory.
                nullable: true
                type: string
              staticPodAddresses:
                description: >-
                  The control-plane addresses of the static pod on this node. No Service gets
                  them.
                items:
                  maxLength: 45
                  type: string
                  x-kubernetes-validations:
                  - message: must be an IPv4 or IPv6 address
                    rule: isIP(self)
                maxItems: 256
                type: array
              takenOver:
                description: |-
                  The addresses that this node has just taken over in large numbers, and whose assignments do
                  not name it yet.
                items:
                  description: >-
                    Addresses that a standby has taken from one silent holder, while a witness
                    answered.
                  properties:
                    from:
                      description: The holder.
                      type: string
                    terms:
                      additionalProperties:
                        format: int64
                        type: integer
                      description: Each address, with the term of its plan.
                      type: object
                  required:
                  - from
                  - terms
                  type: object
                maxItems: 256
                type: array
              tunnel:
                description: The node's end of the tunnel for egress, while an address selects pods.
                nullable: true
                properties:
                  address:
                    description: The address at which other nodes reach it.
                    maxLength: 45
                    type: string
                    x-kubernetes-validations:
                    - message: must be an IPv4 or IPv6 address
                      rule: isIP(self)
                  key:
                    description: The VXLAN identifier that it accepts. Only those who may read VipNodes know it.
                    format: uint32
                    minimum: 0.0
                    type: integer
                  podNetworks:
                    description: The networks of those of its pods that lie in no pod network that the API lists.
                    items:
                      type: string
                    maxItems: 1024
                    type: array
                  sources:
                    description: The source that its pods' packets have inside the tunnel, for each family.
                    items:
                      maxLength: 45
                      type: string
                      x-kubernetes-validations:
                      - message: must be an IPv4 or IPv6 address
                        rule: isIP(self)
                    maxItems: 2
                    type: array
                required:
                - address
                - key
                type: object
              unreachableAddresses:
                description: >-
                  The entries of other nodes' `unwatchedAddresses` that have stopped answering
                  this one.
                items:
                  maxLength: 45
                  type: string
                  x-kubernetes-validations:
                  - message: must be an IPv4 or IPv6 address
                    rule: isIP(self)
                maxItems: 256
                type: array
              unreachedNodes:
                description: The nodes that get no share of a spread address that this node holds.
                items:
                  description: >-
                    A node that answers pings, but does not return the trial packets for a spread
                    address.
                  properties:
                    address:
                      description: The address.
                      maxLength: 45
                      type: string
                      x-kubernetes-validations:
                      - message: must be an IPv4 or IPv6 address
                        rule: isIP(self)
                    node:
                      description: The other node.
                      type: string
                  required:
                  - address
                  - node
                  type: object
                maxItems: 256
                type: array
              unstableLinks:
                description: |-
                  The links on which holders keep falling silent for a moment, so that this node waits longer
                  before it takes over.
                items:
                  properties:
                    longestSilence:
                      description: The longest silence of the last minute after which a holder answered again.
                      maxLength: 24
                      pattern: ^([0-9]{1,6}(\.[0-9]{1,3})?(ms|s|m|h)){1,3}$
                      type: string
                    name:
                      description: The link's name.
                      type: string
                  required:
                  - longestSilence
                  - name
                  type: object
                maxItems: 256
                type: array
              unusableLinks:
                description: The links on which it cannot, apart from those of pods.
                items:
                  properties:
                    name:
                      description: The link's name.
                      type: string
                    portOf:
                      description: >-
                        The bridge or bond whose port it is. A link that is no port carries no ARP or
                        NDP.
                      nullable: true
                      type: string
                  required:
                  - name
                  type: object
                maxItems: 256
                type: array
              unwatchedAddresses:
                description: |-
                  This node's own addresses on the links where it holds a VIP that has no standby. Two other
                  nodes ping them.
                items:
                  maxLength: 45
                  type: string
                  x-kubernetes-validations:
                  - message: must be an IPv4 or IPv6 address
                    rule: isIP(self)
                maxItems: 256
                type: array
            type: object
          status:
            description: What the operator asks of the agent.
            nullable: true
            properties:
              leaseRequests:
                description: The first DHCP leases of new Services.
                items:
                  properties:
                    client:
                      description: Who asks.
                      properties:
                        hostname:
                          description: The name for dynamic DNS.
                          maxLength: 253
                          type: string
                        id:
                          description: The IPv4 client identifier, if the lease was taken with one.
                          maxLength: 253
                          nullable: true
                          type: string
                        mac:
                          description: The hardware address inside the messages. With IPv6 it is the DUID's.
                          pattern: ^[0-9a-f]{2}(:[0-9a-f]{2}){5}$
                          type: string
                        ownMac:
                          description: Frames come from `mac` too.
                          type: boolean
                      required:
                      - hostname
                      - mac
                      type: object
                    family:
                      description: The family of the address.
                      enum:
                      - IPv4
                      - IPv6
                      type: string
                    interface:
                      description: The link to ask on.
                      type: string
                    preferred:
                      description: The address that the Service had before.
                      maxLength: 45
                      nullable: true
                      type: string
                      x-kubernetes-validations:
                      - message: must be an IPv4 or IPv6 address
                        rule: isIP(self)
                    serial:
                      description: The number by which the agent answers.
                      format: int64
                      type: integer
                    vlan:
                      description: The VLAN that this link is.
                      nullable: true
                      properties:
                        id:
                          description: The VLAN's id.
                          format: uint16
                          maximum: 4094.0
                          minimum: 1.0
                          type: integer
                        parent:
                          description: "The link that carries it. Default: the link of the default route."
                          maxLength: 127
                          minLength: 1
                          nullable: true
                          type: string
                        subnets:
                          description: |-
                            The VLAN's subnets. The node gets a route to each, so that it replies to their hosts
                            directly. At most 8.
                          items:
                            maxLength: 64
                            type: string
                          maxItems: 8
                          type: array
                      required:
                      - id
                      type: object
                  required:
                  - client
                  - family
                  - interface
                  - serial
                  type: object
                maxItems: 64
                type: array
              silenceTimeout:
                description: |-
                  The silence after which another node's pods are avoided. It is the shortest
                  `failover.timeout` of the pools. Default: `250ms`.
                maxLength: 24
                nullable: true
                pattern: ^([0-9]{1,6}(\.[0-9]{1,3})?(ms|s|m|h)){1,3}$
                type: string
              spares:
                description: |-
                  The addresses that the next Services will probably get on this node. The agent probes for
                  them ahead of need.
                items:
                  properties:
                    address:
                      description: The address.
                      maxLength: 45
                      type: string
                      x-kubernetes-validations:
                      - message: must be an IPv4 or IPv6 address
                        rule: isIP(self)
                    interface:
                      description: The link that its pool names.
                      nullable: true
                      type: string
                  required:
                  - address
                  type: object
                maxItems: 16
                type: array
            type: object
        required:
        - spec
        title: VipNode
        type: object
    served: true
    storage: true
    subresources:
      status: {}
