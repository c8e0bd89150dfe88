# Generated from crds/src by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    holdfast.dev/version: "0.2.0"
  name: bgppeers.holdfast.dev
spec:
  group: holdfast.dev
  names:
    categories:
    - holdfast
    kind: BgpPeer
    plural: bgppeers
    shortNames:
    - vbp
    singular: bgppeer
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.address
      name: Address
      type: string
    - jsonPath: .spec.asn
      name: ASN
      type: integer
    - jsonPath: .status.established
      name: Established
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A router to which nodes announce addresses.
        properties:
          spec:
            description: "A router to which nodes announce the addresses of pools with `mode: BGP`."
            properties:
              address:
                default: "fe80::"
                description: |-
                  The router's address. Default: `fe80::`, which stands for whichever router is at the other
                  end of `interface`.
                maxLength: 45
                type: string
                x-kubernetes-validations:
                - message: must be an IPv4 or IPv6 address
                  rule: isIP(self)
              anyExternalAsn:
                description: "Accept whichever AS number the router has, apart from `localAsn`. Default: false."
                nullable: true
                type: boolean
              asn:
                default: 0
                description: The router's AS number. Leave it out with `anyExternalAsn`.
                format: int64
                maximum: 4294967294.0
                minimum: 0.0
                type: integer
              bfd:
                description: >-
                  Lets the router notice a dead node in milliseconds. `{}` switches it on with
                  the defaults.
                nullable: true
                properties:
                  multiplier:
                    description: "How many of the node's packets the router may miss. Default: 3."
                    format: int32
                    maximum: 255.0
                    minimum: 2.0
                    nullable: true
                    type: integer
                  receiveInterval:
                    description: "The shortest time between the router's packets. Default: `300ms`."
                    maxLength: 24
                    nullable: true
                    pattern: ^([0-9]{1,6}(\.[0-9]{1,3})?(ms|s|m|h)){1,3}$
                    type: string
                  transmitInterval:
                    description: "The shortest time between the node's packets. Default: `300ms`."
                    maxLength: 24
                    nullable: true
                    pattern: ^([0-9]{1,6}(\.[0-9]{1,3})?(ms|s|m|h)){1,3}$
                    type: string
                type: object
                x-kubernetes-validations:
                - message: transmitInterval must be between 10ms and 60s
                  rule: "!has(self.transmitInterval) || (duration(self.transmitInterval) >= duration('10ms') && duration(self.transmitInterval) <= duration('60s'))"
                - message: receiveInterval must be between 10ms and 60s
                  rule: "!has(self.receiveInterval) || (duration(self.receiveInterval) >= duration('10ms') && duration(self.receiveInterval) <= duration('60s'))"
              gracefulRestart:
                description: |-
                  How long the router keeps a node's routes while its agent restarts, such as `30s`. `0s` switches
                  that off. Default: `15s`, or `0s` with `bfd`.
                maxLength: 24
                nullable: true
                pattern: ^([0-9]{1,6}(\.[0-9]{1,3})?(ms|s|m|h)){1,3}$
                type: string
              holdTime:
                description: "Silence after which either side ends the session. Default: `90s`."
                maxLength: 24
                nullable: true
                pattern: ^([0-9]{1,6}(\.[0-9]{1,3})?(ms|s|m|h)){1,3}$
                type: string
              interface:
                description: The link through which the router is reached. A link-local address needs it.
                maxLength: 15
                minLength: 1
                nullable: true
                type: string
              localAsn:
                description: The nodes' AS number. If it equals `asn`, the peering is iBGP.
                format: int64
                maximum: 4294967294.0
                minimum: 1.0
                type: integer
              multihop:
                description: "The router is not on one of the node's links. Default: false."
                nullable: true
                type: boolean
              nodeSelector:
                description: "The nodes that peer with the router. Default: every node."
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
              passwordSecret:
                description: A Secret in Holdfast's namespace whose key `password` is the TCP MD5 password.
                maxLength: 253
                minLength: 1
                nullable: true
                pattern: ^[a-z0-9.-]+$
                type: string
              port:
                description: "The router's TCP port. Default: 179."
                format: int32
                maximum: 65535.0
                minimum: 1.0
                nullable: true
                type: integer
              routerId:
                description: "The node's BGP identifier. Default: one of its IPv4 addresses, else a hash of its address."
                maxLength: 45
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: must be an IPv4 or IPv6 address
                  rule: isIP(self)
              sourceAddress:
                description: "The node's address for the session. Default: the kernel's choice."
                maxLength: 45
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: must be an IPv4 or IPv6 address
                  rule: isIP(self)
              ttlSecurity:
                description: |-
                  Send with a TTL of 255, and accept no other (RFC 5082). The router must do the same.
                  Default: false.
                nullable: true
                type: boolean
              vrf:
                description: The VRF in which the router is reached, by the name of its device.
                maxLength: 15
                minLength: 1
                nullable: true
                type: string
            required:
            - localAsn
            type: object
            x-kubernetes-validations:
            - message: sourceAddress and address must be of one family
              rule: "!has(self.sourceAddress) || self.sourceAddress.contains(':') == self.address.contains(':')"
            - message: routerId must be an IPv4 address other than 0.0.0.0
              rule: "!has(self.routerId) || (!self.routerId.contains(':') && self.routerId != '0.0.0.0')"
            - message: holdTime must be between 3s and 65535s
              rule: "!has(self.holdTime) || (duration(self.holdTime) >= duration('3s') && duration(self.holdTime) <= duration('65535s'))"
            - message: gracefulRestart must be between 1s and 4095s, or 0s
              rule: "!has(self.gracefulRestart) || duration(self.gracefulRestart) == duration('0s') || (duration(self.gracefulRestart) >= duration('1s') && duration(self.gracefulRestart) <= duration('4095s'))"
            - message: "give either asn, of at least 1, or anyExternalAsn: true"
              rule: (self.asn > 0) != self.?anyExternalAsn.orValue(false)
            - message: give the router's address, or the interface that leads to it
              rule: has(self.interface) || self.address != 'fe80::'
            - message: ttlSecurity accepts only a router on the link, so it cannot go with multihop
              rule: "!(self.?ttlSecurity.orValue(false) && self.?multihop.orValue(false))"
          status:
            description: The sum of the nodes' reports. Each node's own is in its VipNode.
            nullable: true
            properties:
              conditions:
                description: "`Ready` is true when all those nodes have a session. When false, it gives their last errors."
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
              established:
                default: ""
                description: "How many nodes have a session, of those that should: `2/3`."
                type: string
            type: object
        required:
        - spec
        title: BgpPeer
        type: object
    served: true
    storage: true
    subresources:
      status: {}
