apiVersion: v1
kind: List
items:
- apiVersion: metallb.io/v1beta1
  kind: IPAddressPool
  metadata: {name: office, namespace: metallb-system, resourceVersion: "812"}
  spec:
    addresses: [192.0.2.64/27, "2001:db8::100-2001:db8::1ff"]
    avoidBuggyIPs: true
    serviceAllocation: {priority: 50, namespaces: [default, team]}
- apiVersion: metallb.io/v1beta1
  kind: IPAddressPool
  metadata: {name: public, namespace: metallb-system, labels: {zone: edge}}
  spec: {addresses: [198.18.0.0/24], autoAssign: false}
- apiVersion: metallb.io/v1beta1
  kind: L2Advertisement
  metadata: {name: office, namespace: metallb-system}
  spec:
    ipAddressPools: [office]
    interfaces: [eth0]
    nodeSelectors:
    - matchLabels: {kubernetes.io/hostname: n1}
    - matchLabels: {kubernetes.io/hostname: n2}
- apiVersion: metallb.io/v1beta1
  kind: BGPAdvertisement
  metadata: {name: public, namespace: metallb-system}
  spec:
    ipAddressPoolSelectors: [{matchLabels: {zone: edge}}]
    aggregationLength: 24
    localPref: 200
    communities: [vpn-only, "large:64512:1:2"]
    peers: [tor]
- apiVersion: metallb.io/v1beta1
  kind: Community
  metadata: {name: names, namespace: metallb-system}
  spec:
    communities: [{name: vpn-only, value: "1234:1"}]
- apiVersion: metallb.io/v1beta2
  kind: BGPPeer
  metadata: {name: tor, namespace: metallb-system}
  spec:
    myASN: 4200000001
    peerASN: 64512
    peerAddress: 192.0.2.254
    holdTime: 1m30s
    keepaliveTime: 30s
    password: open-sesame
    bfdProfile: fast
    enableGracefulRestart: true
- apiVersion: metallb.io/v1beta1
  kind: BFDProfile
  metadata: {name: fast, namespace: metallb-system}
  spec: {receiveInterval: 100, transmitInterval: 150, detectMultiplier: 4, echoMode: false}
