# Generated from crds/src by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    holdfast.dev/version: "0.2.0"
  name: vippools.holdfast.dev
spec:
  group: holdfast.dev
  names:
    categories:
    - holdfast
    kind: VipPool
    plural: vippools
    shortNames:
    - vp
    - vipp
    singular: vippool
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.used
      name: Used
      type: integer
    - jsonPath: .status.free
      name: Free
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Addresses for LoadBalancer Services, the control plane and egress.
        properties:
          spec:
            description: The addresses that Holdfast may use, and how it serves them.
            properties:
              addresses:
                description: |-
                  Addresses for Services, IPv4 and IPv6 mixed: CIDRs (`192.0.2.64/27`), ranges
                  (`192.0.2.200-192.0.2.210`) and single addresses. At most 1,024 entries, each of any size.
                items:
                  maxLength: 128
                  type: string
                maxItems: 1024
                type: array
              advertisements:
                description: |-
                  Several ways in which Services' addresses are told to routers. The entries replace the peers
                  and attributes in `bgp`. With `mode: Layer2`, the holder advertises an address as well as
                  answering for it. At most 16.
                items:
                  description: One of a pool's `advertisements`.
                  properties:
                    aggregationLength:
                      description: "Announce the IPv4 prefix of this length around the address. Default: 32."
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
                        As in `bgp`. A prefix that several advertisements give one peer has the shortest of their
                        paths.
                      format: int32
                      maximum: 32.0
                      minimum: 0.0
                      nullable: true
                      type: integer
                    communities:
                      description: |-
                        As in `bgp`. A prefix that several advertisements give one peer has the communities of all
                        of them.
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
                    nodeSelectors:
                      description: "Only nodes that match one of these advertise in this way. Default: every node."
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
                      maxItems: 32
                      type: array
                    peers:
                      description: "The names of the BgpPeers to tell. Default: all."
                      items:
                        maxLength: 253
                        type: string
                      maxItems: 64
                      type: array
                  type: object
                maxItems: 16
                type: array
              arpRateLimit:
                description: |-
                  The most ARP packets that an agent sends on the pool's link in any second, for switches with
                  Dynamic ARP Inspection. The limit comes before the failover time. Of several pools on a
                  link, the lowest applies.
                format: int32
                maximum: 10000.0
                minimum: 3.0
                nullable: true
                type: integer
              attach:
                description: |-
                  Where the holder puts an address. Default: `Loopback`. Cilium needs `Link` for IPv6 egress.
                  An address on the link may be taken by kubelet for the node's IP, and by Cilium for the
                  source of all pods.
                enum:
                - Loopback
                - Link
                - null
                nullable: true
                type: string
              autoAssign:
                description: |-
                  With false, only Services that ask for the pool or one of its addresses get one. Default:
                  true.
                nullable: true
                type: boolean
              bgp:
                description: "With `mode: BGP`: to whom, and with which attributes."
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
                description: What becomes of TCP connections when an address moves.
                nullable: true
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
              controlPlane:
                description: The address of the Kubernetes API. The address need not lie inside `addresses`.
                nullable: true
                properties:
                  addresses:
                    description: One address, one of each family, or a DNS name.
                    items:
                      maxLength: 254
                      type: string
                    maxItems: 2
                    minItems: 1
                    type: array
                  extraPorts:
                    description: More TCP ports to let through the address, such as 9345 for RKE2. At most 32.
                    items:
                      format: int32
                      maximum: 65535.0
                      minimum: 1.0
                      type: integer
                    maxItems: 32
                    type: array
                  loadBalance:
                    description: "Spread new connections over all ready API servers. Default: false."
                    nullable: true
                    type: boolean
                  port:
                    description: |-
                      The port on which clients reach the API at the address. Without `loadBalance` it is the API
                      servers' own. Default: the port that the API servers advertise.
                    format: int32
                    maximum: 65535.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  shareWithServices:
                    description: "Let Services that ask for the address have it too, on other ports. Default: false."
                    nullable: true
                    type: boolean
                required:
                - addresses
                type: object
              dhcp:
                description: |-
                  Services lease their addresses from the DHCP server of the pool's link. `{}` switches that
                  on. If `addresses` has any of a family, only Services that ask for `0.0.0.0` or `::` lease
                  one.
                nullable: true
                properties:
                  ownMac:
                    description: |-
                      Send DHCP frames from the Service's own MAC, for switches whose DHCP snooping compares it
                      with the one inside the message. Default: false, so every frame has the node's MAC.
                    nullable: true
                    type: boolean
                type: object
              egress:
                description: |-
                  Source addresses for pods' traffic out of the cluster. The addresses need not lie inside
                  `addresses` and are never given to a Service. At most 1,024 in one pool.
                items:
                  properties:
                    address:
                      description: >-
                        The address. With no selector, only a Cilium policy that names it as its
                        `egressIP` uses it.
                      maxLength: 64
                      type: string
                    destinations:
                      description: |-
                        Only traffic to these networks or addresses does. Default: everything outside the cluster,
                        which also applies while one of them cannot be read. At most 256.
                      items:
                        maxLength: 64
                        type: string
                      maxItems: 256
                      type: array
                    excludedDestinations:
                      description: Traffic to these networks or addresses is left alone. At most 256.
                      items:
                        maxLength: 64
                        type: string
                      maxItems: 256
                      type: array
                    name:
                      description: A name for the address, shown as its owner.
                      maxLength: 63
                      minLength: 1
                      type: string
                    namespaceSelector:
                      description: "The namespaces whose pods leave with the address. Default: all, if there is a `podSelector`."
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
                    nodeSelector:
                      description: |-
                        The nodes that may hold this address. The selector replaces the pool's `nodeSelector` and
                        `nodeSelectors`.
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
                      description: "The pods that leave with the address. Default: all of the selected namespaces."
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
                    ports:
                      description: |-
                        Only traffic to these ports leaves with the address. Default: every port and protocol. At
                        most 64.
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
                      maxItems: 64
                      type: array
                  required:
                  - address
                  - name
                  type: object
                  x-kubernetes-validations:
                  - message: >-
                      destinations, excludedDestinations and ports need a namespaceSelector or a
                      podSelector
                    rule: >-
                      has(self.namespaceSelector) || has(self.podSelector) ||
                      !(has(self.destinations) || has(self.excludedDestinations) || has(self.ports))
                maxItems: 1024
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              failover:
                description: How fast a standby notices that the holder is gone.
                nullable: true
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
              filter:
                description: "Let only declared ports, ICMP and replies through the pool's addresses. Default: true."
                nullable: true
                type: boolean
              gateways:
                description: |-
                  The router of the pool's subnet, one per family. Replies from the pool's addresses leave
                  through it, whatever the node's default route is.
                items:
                  maxLength: 64
                  type: string
                maxItems: 2
                type: array
              ignoreCordon:
                description: |-
                  Treat a cordoned node like any other. Default: false, so it gets no addresses and hands over
                  those that another node can take.
                nullable: true
                type: boolean
              interface:
                description: |-
                  The link on which addresses are announced, by its name or an alternative name. `default` is
                  the link of the default route. Default: the link whose subnet contains the address, or
                  `default` if no node has that subnet.
                maxLength: 127
                minLength: 1
                nullable: true
                type: string
              maxPerNode:
                description: |-
                  The most addresses of this pool that the operator places on one node. A takeover may exceed
                  it.
                format: int32
                maximum: 2000.0
                minimum: 1.0
                nullable: true
                type: integer
              mode:
                description: |-
                  How addresses are announced: by ARP and NDP, to routers, through a routing daemon on the
                  node, or not at all. Default: `Layer2`.
                enum:
                - Layer2
                - BGP
                - None
                - RoutingTable
                - null
                nullable: true
                type: string
              namespaceSelector:
                description: |-
                  Only Services in namespaces with these labels may use the pool. Every namespace has the
                  label `kubernetes.io/metadata.name`.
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
              namespaceSelectors:
                description: The namespace must also match one of these, if there are any. At most 32.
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
                maxItems: 32
                type: array
              nodeLabels:
                description: "List the pool's addresses in their holders' labels and annotation. Default: true."
                nullable: true
                type: boolean
              nodeSelector:
                description: |-
                  Only nodes with these labels hold the pool's addresses, the control plane's aside. Default:
                  every node.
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
                description: A node must also match one of these, if there are any. At most 32.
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
                maxItems: 32
                type: array
              order:
                description: "The end of the pool from which addresses are handed out. Default: `Ascending`."
                enum:
                - Ascending
                - Descending
                - null
                nullable: true
                type: string
              preferredNodes:
                description: >-
                  Nodes to choose first. The node whose matching weights add up highest wins. At
                  most 16.
                items:
                  properties:
                    selector:
                      description: The labels of the preferred nodes.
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
                    weight:
                      description: How strong the preference is.
                      format: int32
                      maximum: 100.0
                      minimum: 1.0
                      type: integer
                  required:
                  - selector
                  - weight
                  type: object
                maxItems: 16
                type: array
              priority:
                description: |-
                  Of the pools that admit a Service, the one with the lowest priority is used first. Pools
                  with none come last, and ties go by name.
                format: int32
                maximum: 2147483647.0
                minimum: 0.0
                nullable: true
                type: integer
              probeAhead:
                description: |-
                  Keep probing for the next free address of each family, so that a new Service need not wait
                  half a second. That takes ten broadcasts in seven seconds for each. Default: false.
                nullable: true
                type: boolean
              rebalance:
                description: "Move addresses, one at a time, to nodes that have returned or are preferred. Default: false."
                nullable: true
                type: boolean
              routingTable:
                description: "With `mode: RoutingTable`: where the routes go."
                nullable: true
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
              serviceSelector:
                description: Only Services with these labels may use the pool.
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
              serviceSelectors:
                description: The Service must also match one of these, if there are any. At most 32.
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
                maxItems: 32
                type: array
              shareAcrossNamespaces:
                description: "Let Services of different namespaces share an address. Default: false."
                nullable: true
                type: boolean
              skipZeroAnd255:
                description: "Never hand out IPv4 addresses that end in .0 or .255. Default: false."
                nullable: true
                type: boolean
              upnp:
                description: |-
                  Let Services with the annotation `holdfast.dev/upnp: "true"` have the router forward their
                  ports. Default: false.
                nullable: true
                type: boolean
              vlan:
                description: |-
                  Announce on this VLAN. The agents make its link, `holdfast.ID`, and remove it when no
                  address needs it.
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
            x-kubernetes-validations:
            - message: "dhcp, vlan and upnp need mode: Layer2"
              rule: >-
                self.?mode.orValue('Layer2') == 'Layer2' || !(has(self.dhcp) || has(self.vlan)
                || self.?upnp.orValue(false))
            - message: with vlan, give the link that carries it as vlan.parent, and leave interface out
              rule: "!(has(self.vlan) && has(self.interface))"
            - message: "routingTable needs mode: RoutingTable, and advertisements cannot go with that"
              rule: "self.?mode.orValue('') == 'RoutingTable' ? !has(self.advertisements) : !has(self.routingTable)"
            - message: "bgp has no effect without mode: BGP"
              rule: "!has(self.bgp) || self.?mode.orValue('') == 'BGP'"
            - message: "with mode: None no node has an address, so the pool cannot have controlPlane, egress or advertisements"
              rule: >-
                self.?mode.orValue('') != 'None' || !(has(self.controlPlane) ||
                (has(self.egress) && size(self.egress) > 0) || has(self.advertisements))
          status:
            description: What the operator makes of the pool.
            nullable: true
            properties:
              conditions:
                description: "`Ready` is false when part of the pool cannot be used. The rest still is."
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
              formerOwners:
                description: |-
                  The addresses of Services that are gone, oldest first. A Service of that name gets its
                  address back while it is free. At most 1,024.
                items:
                  properties:
                    address:
                      description: The address that it had.
                      maxLength: 45
                      type: string
                      x-kubernetes-validations:
                      - message: must be an IPv4 or IPv6 address
                        rule: isIP(self)
                    service:
                      description: The Service, as `namespace/name`.
                      type: string
                  required:
                  - address
                  - service
                  type: object
                maxItems: 1024
                type: array
              free:
                default: ""
                description: |-
                  How many addresses Services can still get. The count is text because an IPv6 pool can exceed
                  64 bits.
                type: string
              recentlyFreed:
                description: |-
                  The addresses that Services have given back, the oldest first. These addresses are used
                  again in this order, after all others. At most 1,024.
                items:
                  maxLength: 45
                  type: string
                  x-kubernetes-validations:
                  - message: must be an IPv4 or IPv6 address
                    rule: isIP(self)
                maxItems: 1024
                type: array
              used:
                default: 0
                description: How many of the pool's addresses have an assignment.
                format: int64
                type: integer
              usedElsewhere:
                description: |-
                  The addresses that were passed over because another host answered for them. These addresses
                  are tried again when no other address is left. At most 256.
                items:
                  properties:
                    address:
                      description: The address.
                      maxLength: 45
                      type: string
                      x-kubernetes-validations:
                      - message: must be an IPv4 or IPv6 address
                        rule: isIP(self)
                    lastSeen:
                      default: ""
                      description: When it last did.
                      type: string
                    mac:
                      description: The MAC that answered for it, if that is known.
                      nullable: true
                      pattern: ^[0-9a-f]{2}(:[0-9a-f]{2}){5}$
                      type: string
                  required:
                  - address
                  type: object
                maxItems: 256
                type: array
            type: object
        required:
        - spec
        title: VipPool
        type: object
    served: true
    storage: true
    subresources:
      status: {}
