# Generated from crds/src by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    holdfast.dev/version: "0.2.0"
  name: vipassignments.holdfast.dev
spec:
  group: holdfast.dev
  names:
    categories:
    - holdfast
    kind: VipAssignment
    plural: vipassignments
    shortNames:
    - vip
    - vipa
    - vips
    singular: vipassignment
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.address
      name: Address
      type: string
    - jsonPath: .spec.purpose
      name: Purpose
      type: string
    - jsonPath: .spec.owners[0]
      name: Owner
      type: string
    - jsonPath: .status.holder
      name: Holder
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.pool
      name: Pool
      priority: 1
      type: string
    - jsonPath: .spec.standbys
      name: Standbys
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: One address in use, and the node that holds it. It is named after the address.
        properties:
          spec:
            description: The plan for one address, written by the operator.
            properties:
              address:
                description: The address.
                maxLength: 45
                type: string
                x-kubernetes-validations:
                - message: must be an IPv4 or IPv6 address
                  rule: isIP(self)
              draining:
                description: |-
                  Former holders that still serve their connections, the latest first. Each is also in
                  `standbys` or `previous`.
                items:
                  description: A former holder that still serves connections.
                  properties:
                    id:
                      description: Tells this drain from an earlier one of the same node.
                      format: int64
                      type: integer
                    node:
                      description: The node.
                      maxLength: 253
                      type: string
                    portRange:
                      description: "For an address that pods leave with: the range of source ports that its connections have."
                      format: uint8
                      maximum: 8.0
                      minimum: 0.0
                      type: integer
                    until:
                      description: When its remaining connections are ended.
                      maxLength: 32
                      type: string
                  required:
                  - id
                  - node
                  - until
                  type: object
                maxItems: 8
                type: array
              freed:
                description: |-
                  The address has no owner any more. The address stays reserved until the nodes in its plan
                  have let go.
                type: boolean
              holder:
                description: >-
                  The node that should have the address. The field is absent when no node is
                  eligible.
                maxLength: 253
                nullable: true
                type: string
              inherited:
                description: |-
                  The address's Service had it from another load balancer, which is given longer to answer
                  before a node first takes it.
                type: boolean
              owners:
                description: "Who uses it: Services as `namespace/name`, an egress entry's name, `control-plane` or `drill`."
                items:
                  maxLength: 320
                  type: string
                maxItems: 256
                type: array
              pool:
                description: The pool that it came from.
                maxLength: 253
                type: string
              previous:
                description: |-
                  Nodes that have left the plan, the last holder first. These nodes still hear of changes to
                  it.
                items:
                  maxLength: 253
                  type: string
                maxItems: 32
                type: array
              purpose:
                description: What it is for.
                enum:
                - Service
                - ControlPlane
                - Egress
                - Drill
                type: string
              requestedPool:
                description: |-
                  The pool that its Service named. The Service keeps the address for as long as it names this
                  one.
                maxLength: 253
                nullable: true
                type: string
              settings:
                default: {}
                description: >-
                  How the address is served. Copied from the pool, so that the address outlives
                  it.
                properties:
                  advertisements:
                    description: |-
                      These advertisements replace the peers and attributes in `bgp`. With layer 2, the node that
                      has the address advertises them.
                    items:
                      description: One of a pool's `advertisements`, as it is in a plan.
                      properties:
                        bgp:
                          default: {}
                          description: To whom, and with which attributes.
                          properties:
                            aggregationLength:
                              description: "Announce the IPv4 prefix of this length around a Service's address. Default: 32."
                              format: int32
                              maximum: 32.0
                              minimum: 1.0
                              nullable: true
                              type: integer
                            aggregationLengthV6:
                              description: "Announce the IPv6 prefix of this length. Default: 128."
                              format: int32
                              maximum: 128.0
                              minimum: 1.0
                              nullable: true
                              type: integer
                            asPathPrepend:
                              description: |-
                                How many more times the nodes' AS number is put into the path, for eBGP peers. Routers then
                                prefer another site that announces the address with fewer. Default: 0.
                              format: int32
                              maximum: 32.0
                              minimum: 0.0
                              nullable: true
                              type: integer
                            communities:
                              description: >-
                                Standard (`64512:100`) and large (`64512:1:100`) communities, `no-export` or
                                `no-advertise`.
                              items:
                                maxLength: 40
                                type: string
                              maxItems: 64
                              type: array
                            localPref:
                              description: "The local preference, for iBGP peers. Default: 100."
                              format: int64
                              maximum: 4294967295.0
                              minimum: 0.0
                              nullable: true
                              type: integer
                            peers:
                              description: "The names of the BgpPeers to tell. Default: all."
                              items:
                                maxLength: 253
                                type: string
                              maxItems: 64
                              type: array
                            requireEndpoints:
                              description: |-
                                Withdraw the route of a Service that has no ready endpoint, so that another site takes over.
                                A Service with `externalTrafficPolicy: Local` always does that. Default: false.
                              nullable: true
                              type: boolean
                            singleActive:
                              description: |-
                                One node takes all of an address's traffic, and its standbys announce a worse path. Egress
                                addresses always have a single active node. Default: false, so that the router spreads
                                traffic over all nodes.
                              nullable: true
                              type: boolean
                          type: object
                        nodes:
                          description: "The nodes that advertise in this way. Default: all."
                          items:
                            type: string
                          nullable: true
                          type: array
                      type: object
                    type: array
                  affinity:
                    description: The Services whose clients stay with their pods.
                    items:
                      description: "A Service with `sessionAffinity: ClientIP`."
                      properties:
                        nodes:
                          description: |-
                            With `externalTrafficPolicy: Local`: the only nodes that can keep a client, because they have
                            a ready pod.
                          items:
                            type: string
                          nullable: true
                          type: array
                        ports:
                          default: []
                          description: Its ports.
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
                          type: array
                        seconds:
                          description: For how long a client stays with its pod after its last connection began.
                          format: uint32
                          minimum: 0.0
                          type: integer
                      required:
                      - seconds
                      type: object
                    type: array
                  announcers:
                    description: |-
                      The ways in which the address is announced. Default: `BGP` if `bgp` is present, and else
                      `Layer2`. With `None` no node has it. An agent refuses a list that it does not support.
                    items:
                      maxLength: 32
                      type: string
                    maxItems: 8
                    type: array
                  api:
                    description: "For a control-plane address: the API servers behind it."
                    nullable: true
                    properties:
                      backends:
                        description: "With load balancing: every known API server, healthy or not, as address and port."
                        items:
                          type: string
                        type: array
                      port:
                        description: The port on which clients reach the API at the address.
                        format: uint16
                        maximum: 65535.0
                        minimum: 0.0
                        type: integer
                      serverPort:
                        description: The port on which each node's own API server listens.
                        format: uint16
                        maximum: 65535.0
                        minimum: 0.0
                        type: integer
                    required:
                    - port
                    - serverPort
                    type: object
                  arpRateLimit:
                    description: The most ARP packets a second on the link.
                    format: int32
                    nullable: true
                    type: integer
                  attach:
                    description: "Where the holder puts the address. Default: `Loopback`."
                    enum:
                    - Loopback
                    - Link
                    type: string
                  bgp:
                    description: >-
                      How the address is announced by BGP. With `RoutingTable`, only `singleActive`
                      counts.
                    nullable: true
                    properties:
                      aggregationLength:
                        description: "Announce the IPv4 prefix of this length around a Service's address. Default: 32."
                        format: int32
                        maximum: 32.0
                        minimum: 1.0
                        nullable: true
                        type: integer
                      aggregationLengthV6:
                        description: "Announce the IPv6 prefix of this length. Default: 128."
                        format: int32
                        maximum: 128.0
                        minimum: 1.0
                        nullable: true
                        type: integer
                      asPathPrepend:
                        description: |-
                          How many more times the nodes' AS number is put into the path, for eBGP peers. Routers then
                          prefer another site that announces the address with fewer. Default: 0.
                        format: int32
                        maximum: 32.0
                        minimum: 0.0
                        nullable: true
                        type: integer
                      communities:
                        description: >-
                          Standard (`64512:100`) and large (`64512:1:100`) communities, `no-export` or
                          `no-advertise`.
                        items:
                          maxLength: 40
                          type: string
                        maxItems: 64
                        type: array
                      localPref:
                        description: "The local preference, for iBGP peers. Default: 100."
                        format: int64
                        maximum: 4294967295.0
                        minimum: 0.0
                        nullable: true
                        type: integer
                      peers:
                        description: "The names of the BgpPeers to tell. Default: all."
                        items:
                          maxLength: 253
                          type: string
                        maxItems: 64
                        type: array
                      requireEndpoints:
                        description: |-
                          Withdraw the route of a Service that has no ready endpoint, so that another site takes over.
                          A Service with `externalTrafficPolicy: Local` always does that. Default: false.
                        nullable: true
                        type: boolean
                      singleActive:
                        description: |-
                          One node takes all of an address's traffic, and its standbys announce a worse path. Egress
                          addresses always have a single active node. Default: false, so that the router spreads
                          traffic over all nodes.
                        nullable: true
                        type: boolean
                    type: object
                  connections:
                    description: |-
                      What becomes of connections when the address moves. `replicate` is set only where it can
                      work.
                    properties:
                      drainTimeout:
                        description: |-
                          For how long after a planned move the old holder goes on serving the connections that it
                          has. `0s` ends them with the move. Default: `1h`.
                        maxLength: 24
                        nullable: true
                        pattern: ^([0-9]{1,6}(\.[0-9]{1,3})?(ms|s|m|h)){1,3}$
                        type: string
                      replicate:
                        description: |-
                          Copy connections to the standbys, so that they survive a crash of the holder. Pods on other
                          nodes then see the address itself as their client, and the agents open a TCP port to each
                          other. Default: false.
                        nullable: true
                        type: boolean
                      spread:
                        description: |-
                          On layer 2, a Service with `externalTrafficPolicy: Local` uses its pods on all nodes of the
                          link, and not only those on the holder. Each node replies to its clients directly, so
                          several MACs send from the address. Default: false.
                        nullable: true
                        type: boolean
                    type: object
                    x-kubernetes-validations:
                    - message: drainTimeout must be at most 168h
                      rule: "!has(self.drainTimeout) || duration(self.drainTimeout) <= duration('168h')"
                  dhcp:
                    description: The address is leased, and its holder renews the lease as this client.
                    nullable: true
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
                  drill:
                    description: "For a drill's address: what `kubectl holdfast drill` asks of the nodes."
                    nullable: true
                    properties:
                      gratuitousOnly:
                        description: The holder announces the address only by gratuitous ARP or NDP.
                        type: boolean
                      id:
                        description: The UID of the Lease.
                        type: string
                      nodes:
                        description: The nodes that take part.
                        items:
                          type: string
                        type: array
                      silenced:
                        description: This node lets go of the address, and tells no other node.
                        nullable: true
                        type: string
                    type: object
                  egress:
                    description: The pods' traffic that leaves with the address.
                    nullable: true
                    properties:
                      byCilium:
                        description: Cilium alone carries the traffic, by a policy that the operator writes.
                        type: boolean
                      destinations:
                        description: The networks that they send to.
                        items:
                          type: string
                        type: array
                      excludedDestinations:
                        description: The parts of those that are left out.
                        items:
                          type: string
                        type: array
                      namespaceSelector:
                        description: "The pods' namespaces. Default: all."
                        nullable: true
                        properties:
                          matchExpressions:
                            description: >-
                              matchExpressions is a list of label selector requirements. The requirements are
                              ANDed.
                            items:
                              description: >-
                                A label selector requirement is a selector that contains values, a key, and an
                                operator that relates the key and values.
                              properties:
                                key:
                                  description: key is the label key that the selector applies to.
                                  type: string
                                operator:
                                  description: >-
                                    operator represents a key's relationship to a set of values. Valid operators
                                    are In, NotIn, Exists and DoesNotExist.
                                  type: string
                                values:
                                  description: >-
                                    values is an array of string values. If the operator is In or NotIn, the values
                                    array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                    array must be empty. This array is replaced during a strategic merge patch.
                                  items:
                                    type: string
                                  type: array
                              required:
                              - key
                              - operator
                              type: object
                            type: array
                          matchLabels:
                            additionalProperties:
                              type: string
                            description: >-
                              matchLabels is a map of {key,value} pairs. A single {key,value} in the
                              matchLabels map is equivalent to an element of matchExpressions, whose key field is
                              "key", the operator is "In", and the values array contains only "value". The
                              requirements are ANDed.
                            type: object
                        type: object
                      podSelector:
                        description: "The pods. Default: all of those namespaces."
                        nullable: true
                        properties:
                          matchExpressions:
                            description: >-
                              matchExpressions is a list of label selector requirements. The requirements are
                              ANDed.
                            items:
                              description: >-
                                A label selector requirement is a selector that contains values, a key, and an
                                operator that relates the key and values.
                              properties:
                                key:
                                  description: key is the label key that the selector applies to.
                                  type: string
                                operator:
                                  description: >-
                                    operator represents a key's relationship to a set of values. Valid operators
                                    are In, NotIn, Exists and DoesNotExist.
                                  type: string
                                values:
                                  description: >-
                                    values is an array of string values. If the operator is In or NotIn, the values
                                    array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                    array must be empty. This array is replaced during a strategic merge patch.
                                  items:
                                    type: string
                                  type: array
                              required:
                              - key
                              - operator
                              type: object
                            type: array
                          matchLabels:
                            additionalProperties:
                              type: string
                            description: >-
                              matchLabels is a map of {key,value} pairs. A single {key,value} in the
                              matchLabels map is equivalent to an element of matchExpressions, whose key field is
                              "key", the operator is "In", and the values array contains only "value". The
                              requirements are ANDed.
                            type: object
                        type: object
                      portRange:
                        description: The range of source ports that the holder gives TCP connections, counted from 0.
                        format: uint8
                        maximum: 8.0
                        minimum: 0.0
                        type: integer
                      ports:
                        description: "The ports that they send to. Default: every port and protocol."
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
                        type: array
                      position:
                        description: >-
                          The entry's place in its pool's list. While a mistake widens the selection, it
                          is 32768 more.
                        format: uint16
                        maximum: 65535.0
                        minimum: 0.0
                        type: integer
                      sourcePorts:
                        description: "The ports that they send from. Default: any."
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
                        type: array
                      tag:
                        description: |-
                          Only agents of version 0.1.0 read this. The operator keeps it as it is, and gives new
                          addresses none.
                        format: uint8
                        maximum: 255.0
                        minimum: 0.0
                        type: integer
                    type: object
                  failover:
                    description: The failover timers. If the field is absent, the default timers apply.
                    properties:
                      interval:
                        default: 100ms
                        description: >-
                          Time between a standby's checks of the holder, such as `1s`. The default is
                          `100ms`.
                        maxLength: 24
                        pattern: ^([0-9]{1,6}(\.[0-9]{1,3})?(ms|s|m|h)){1,3}$
                        type: string
                      timeout:
                        default: 250ms
                        description: |-
                          Silence after which a standby takes over. The timeout must be at least twice the interval.
                          The default is `250ms`.
                        maxLength: 24
                        pattern: ^([0-9]{1,6}(\.[0-9]{1,3})?(ms|s|m|h)){1,3}$
                        type: string
                    type: object
                    x-kubernetes-validations:
                    - message: interval must be between 5ms and 5s
                      rule: >-
                        duration(self.interval) >= duration('5ms') && duration(self.interval) <=
                        duration('5s')
                    - message: timeout (250ms unless set) must be at least twice the interval, and at most 15s
                      rule: >-
                        duration(self.timeout) >= duration(self.interval) + duration(self.interval) &&
                        duration(self.timeout) <= duration('15s')
                  forwardedPorts:
                    description: The ports that the holder has the router forward, by UPnP.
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
                    type: array
                  gateway:
                    description: The router through which replies leave.
                    maxLength: 45
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: must be an IPv4 or IPv6 address
                      rule: isIP(self)
                  guards:
                    description: |-
                      The ports that a pod on one of the plan's nodes has as its `hostPort`, and on which the Service
                      turns some clients away.
                    items:
                      properties:
                        closedOn:
                          description: >-
                            Nobody may connect through these nodes, because the Service has no endpoint for
                            them.
                          items:
                            type: string
                          type: array
                        port:
                          description: The Service's port.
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
                        sources:
                          description: "Only these networks may connect. Default: all."
                          items:
                            type: string
                          nullable: true
                          type: array
                      required:
                      - port
                      type: object
                    type: array
                  ignoreCordon:
                    description: A cordoned node is treated like any other.
                    type: boolean
                  interface:
                    description: |-
                      The link on which the address is announced. `default`: that of the default route. Default:
                      the one whose subnet contains it.
                    nullable: true
                    type: string
                  kubeVipLabel:
                    description: The holder also carries `kube-vip.io/has-ip` for this address.
                    type: boolean
                  nodeSelector:
                    description: The nodes that may hold the address.
                    nullable: true
                    properties:
                      matchExpressions:
                        description: >-
                          matchExpressions is a list of label selector requirements. The requirements are
                          ANDed.
                        items:
                          description: >-
                            A label selector requirement is a selector that contains values, a key, and an
                            operator that relates the key and values.
                          properties:
                            key:
                              description: key is the label key that the selector applies to.
                              type: string
                            operator:
                              description: >-
                                operator represents a key's relationship to a set of values. Valid operators
                                are In, NotIn, Exists and DoesNotExist.
                              type: string
                            values:
                              description: >-
                                values is an array of string values. If the operator is In or NotIn, the values
                                array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                array must be empty. This array is replaced during a strategic merge patch.
                              items:
                                type: string
                              type: array
                          required:
                          - key
                          - operator
                          type: object
                        type: array
                      matchLabels:
                        additionalProperties:
                          type: string
                        description: >-
                          matchLabels is a map of {key,value} pairs. A single {key,value} in the
                          matchLabels map is equivalent to an element of matchExpressions, whose key field is
                          "key", the operator is "In", and the values array contains only "value". The
                          requirements are ANDed.
                        type: object
                    type: object
                  nodeSelectors:
                    description: The nodes must also match one of these, if there are any.
                    items:
                      description: >-
                        A label selector is a label query over a set of resources. The result of
                        matchLabels and matchExpressions are ANDed. An empty label selector matches all
                        objects. A null label selector matches no objects.
                      properties:
                        matchExpressions:
                          description: >-
                            matchExpressions is a list of label selector requirements. The requirements are
                            ANDed.
                          items:
                            description: >-
                              A label selector requirement is a selector that contains values, a key, and an
                              operator that relates the key and values.
                            properties:
                              key:
                                description: key is the label key that the selector applies to.
                                type: string
                              operator:
                                description: >-
                                  operator represents a key's relationship to a set of values. Valid operators
                                  are In, NotIn, Exists and DoesNotExist.
                                type: string
                              values:
                                description: >-
                                  values is an array of string values. If the operator is In or NotIn, the values
                                  array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                  array must be empty. This array is replaced during a strategic merge patch.
                                items:
                                  type: string
                                type: array
                            required:
                            - key
                            - operator
                            type: object
                          type: array
                        matchLabels:
                          additionalProperties:
                            type: string
                          description: >-
                            matchLabels is a map of {key,value} pairs. A single {key,value} in the
                            matchLabels map is equivalent to an element of matchExpressions, whose key field is
                            "key", the operator is "In", and the values array contains only "value". The
                            requirements are ANDed.
                          type: object
                      type: object
                    type: array
                  ports:
                    description: The ports that pass the filter.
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
                    type: array
                  routingTable:
                    description: "With the announcer `RoutingTable`: where its route goes."
                    properties:
                      protocol:
                        description: "The protocol number on each route. Default: 248."
                        format: int32
                        maximum: 255.0
                        minimum: 5.0
                        nullable: true
                        type: integer
                      table:
                        description: "The table's number. Default: 198."
                        format: int32
                        maximum: 1000000000.0
                        minimum: 1.0
                        nullable: true
                        type: integer
                    type: object
                    x-kubernetes-validations:
                    - message: "table cannot be one of the kernel's own: 253, 254 or 255"
                      rule: "!(self.?table.orValue(0) in [253, 254, 255])"
                    - message: "protocol 72 marks Holdfast's other routes: choose another"
                      rule: self.?protocol.orValue(0) != 72
                  spread:
                    description: "With `connections.spread`, where it can work: the nodes that serve each `Local` Service."
                    items:
                      description: How the new connections of one `Local` Service are shared between nodes.
                      properties:
                        nodes:
                          default: []
                          description: |-
                            Each node's weight, which is the number of its ready pods. A node with 0 gets no new
                            connections, and keeps those that it has.
                          items:
                            properties:
                              node:
                                description: The node.
                                type: string
                              weight:
                                description: Its weight.
                                format: uint16
                                maximum: 65535.0
                                minimum: 0.0
                                type: integer
                            required:
                            - node
                            - weight
                            type: object
                          type: array
                        ports:
                          default: []
                          description: Its ports.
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
                          type: array
                        service:
                          description: The Service, as `namespace/name`.
                          type: string
                      required:
                      - service
                      type: object
                    type: array
                  unfiltered:
                    description: Every port passes.
                    type: boolean
                  unlabelled:
                    description: The holder does not list the address in its labels.
                    type: boolean
                  vlan:
                    description: The VLAN that `interface` is. Each node of the plan makes that link.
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
                type: object
              standbys:
                description: >-
                  The nodes that watch the holder and take over, in this order. With BGP they
                  announce too.
                items:
                  maxLength: 253
                  type: string
                maxItems: 63
                type: array
              successor:
                description: |-
                  The node that the address is about to move to. Set it to ask for a move; the operator clears
                  it.
                maxLength: 253
                nullable: true
                type: string
              term:
                default: 0
                description: >-
                  Rises whenever the holder changes, so that agents can tell on the wire whose
                  plan is newer.
                format: int64
                minimum: 0.0
                type: integer
              unfenced:
                description: |-
                  A former holder whose label has not been removed yet, usually because the API server refuses
                  changes to its Node. No node gets the label until it has been.
                maxLength: 253
                nullable: true
                type: string
            required:
            - address
            - pool
            - purpose
            type: object
            x-kubernetes-validations:
            - message: address and purpose cannot change
              rule: self.address == oldSelf.address && self.purpose == oldSelf.purpose
            - message: "only the operator changes holder and term: to move the address, set spec.successor"
              rule: "self.term > oldSelf.term || (self.term == oldSelf.term && (has(self.holder) ? has(oldSelf.holder) && self.holder == oldSelf.holder : !has(oldSelf.holder)))"
          status:
            description: What is so, written mostly by agents.
            nullable: true
            properties:
              announcedBy:
                additionalProperties:
                  type: string
                description: "With BGP: the nodes that announce the address, each with the peers that it has told."
                type: object
              backends:
                description: "With load balancing: each API server, as the holder sees it."
                items:
                  properties:
                    address:
                      description: The API server's address and port.
                      type: string
                    healthy:
                      description: Whether it is ready for new connections.
                      type: boolean
                    message:
                      description: Why it is not.
                      type: string
                  required:
                  - address
                  - healthy
                  type: object
                type: array
              conditions:
                description: |-
                  `Ready`: a client would be served. `PoliciesMatch`: Cilium can use the address for every
                  policy that names it. The others are present only while they are false. `Reachable`: a node
                  has the address, but has nothing to forward to or cannot be reached. `Protected`: no standby
                  can take over quickly. `InPool`: no pool lists the address any more. `Stable`: moves are
                  damped or held, or the holder and another node cannot reach each other. `PortsFree`: a `hostPort` on the holder can take the Service's connections.
                  `Labelled`: the holder's Node cannot be labelled. `InUse`: no pod or policy uses an egress
                  address. `KeepsConnections`: a planned move may end connections. `Replicated`: a crash
                  would, in spite of `replicate`. `Enforced`: some of the selected traffic may leave with
                  another source, or the selection has a mistake. `Leased`: the DHCP lease cannot be renewed.
                  `Forwarded`: the router does not forward every port that UPnP asks for. `Advertised`: no
                  router hears the pool's `advertisements`. `HostsReady`: a setting of a node is in the way.
                  `Spread`: a node with ready pods gets no share, in spite of `spread`.
                items:
                  description: One aspect of an object's state.
                  properties:
                    lastTransitionTime:
                      default: ""
                      description: When the status last changed.
                      type: string
                    message:
                      default: ""
                      description: The cause and the cure.
                      type: string
                    observedGeneration:
                      description: The generation that the condition describes, where that matters.
                      format: int64
                      nullable: true
                      type: integer
                    reason:
                      default: ""
                      description: The cause, in one word.
                      type: string
                    status:
                      description: "`True` or `False`."
                      type: string
                    type:
                      description: The aspect.
                      type: string
                  required:
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              conflictingMac:
                description: |-
                  The MAC of the host that answers for the address, while `Ready` has the reason
                  `AddressInUse`.
                nullable: true
                pattern: ^[0-9a-f]{2}(:[0-9a-f]{2}){5}$
                type: string
              draining:
                additionalProperties:
                  description: What a draining node has counted.
                  properties:
                    flows:
                      description: |-
                        The TCP connections and UDP flows that still pass through the node, and the clients with
                        affinity that it remembers.
                      format: uint32
                      minimum: 0.0
                      type: integer
                    id:
                      description: The `id` of the drain.
                      format: int64
                      type: integer
                  required:
                  - flows
                  - id
                  type: object
                description: For each node in `spec.draining`, the connections that it has left.
                type: object
              holder:
                description: The node that has the address.
                nullable: true
                type: string
              interface:
                description: The link on which it announces the address.
                nullable: true
                type: string
              lease:
                description: What is wrong with the address's DHCP lease, if anything is.
                nullable: true
                properties:
                  error:
                    description: Why the holder cannot renew the lease.
                    nullable: true
                    type: string
                  replacement:
                    description: The address that the server has leased in place of this one.
                    maxLength: 45
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: must be an IPv4 or IPv6 address
                      rule: isIP(self)
                type: object
              moves:
                description: |-
                  The last ten moves, the oldest first. A move is listed up to ten seconds late, when its
                  cause is known.
                items:
                  properties:
                    cause:
                      description: Why, as one of Holdfast's reasons.
                      type: string
                    from:
                      description: The node that had it.
                      type: string
                    outage:
                      description: |-
                        For how long no node answered for the address, as the new holder saw it. The field is absent
                        if that node could not tell, as with BGP.
                      maxLength: 24
                      nullable: true
                      pattern: ^([0-9]{1,6}(\.[0-9]{1,3})?(ms|s|m|h)){1,3}$
                      type: string
                    term:
                      default: 0
                      description: The term that the move began.
                      format: int64
                      type: integer
                    time:
                      description: When the address moved.
                      type: string
                    to:
                      description: The node that got it. The field is absent if none did.
                      nullable: true
                      type: string
                  required:
                  - cause
                  - from
                  - time
                  type: object
                maxItems: 10
                type: array
              policies:
                description: The CiliumEgressGatewayPolicies that use the address.
                items:
                  type: string
                type: array
              releasedBy:
                description: The nodes that have let go of a freed address.
                items:
                  type: string
                type: array
              selectedPods:
                description: |-
                  How many pods leave with the address. The count is absent if the address selects none by
                  itself.
                format: uint32
                minimum: 0.0
                nullable: true
                type: integer
              standIn:
                description: |-
                  A standby's report that it has taken over. The report counts only for the generation that it
                  names.
                nullable: true
                properties:
                  contested:
                    description: The planned holder says that it still has the address and a working link.
                    type: boolean
                  generation:
                    description: The generation of the plan that it saw.
                    format: int64
                    type: integer
                  node:
                    description: The standby.
                    type: string
                  witnessed:
                    description: A router or a third node answered it, so its own link works.
                    type: boolean
                required:
                - generation
                - node
                - witnessed
                type: object
              takeover:
                description: How the holder came to have the address, as it saw that.
                nullable: true
                properties:
                  afterSilence:
                    description: The last holder had fallen silent. With false, it had let go.
                    type: boolean
                  node:
                    description: The node that took the address.
                    type: string
                  outage:
                    description: The time since the last holder had answered, or had let go.
                    maxLength: 24
                    pattern: ^([0-9]{1,6}(\.[0-9]{1,3})?(ms|s|m|h)){1,3}$
                    type: string
                  time:
                    description: When it did.
                    type: string
                required:
                - node
                - outage
                - time
                type: object
              upnp:
                description: What the router has answered, if the address has `forwardedPorts`.
                nullable: true
                properties:
                  error:
                    description: Why a port is not forwarded.
                    nullable: true
                    type: string
                  outsideAddress:
                    description: The router's address on its other side.
                    maxLength: 45
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: must be an IPv4 or IPv6 address
                      rule: isIP(self)
                type: object
              withdrawals:
                description: >-
                  Rises when a stand-in withdraws, so that its report fails if it is still on its
                  way.
                format: int64
                type: integer
            type: object
        required:
        - spec
        title: VipAssignment
        type: object
    served: true
    storage: true
    subresources:
      status: {}
