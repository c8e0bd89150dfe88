# Generated from chart/templates/rbac.yaml by `make generate`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: holdfast-operator
  labels:
    app.kubernetes.io/instance: holdfast
    app.kubernetes.io/name: holdfast-operator
    app.kubernetes.io/part-of: holdfast
    app.kubernetes.io/version: 0.2.0
  namespace: holdfast-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: holdfast-agent
  labels:
    app.kubernetes.io/instance: holdfast
    app.kubernetes.io/name: holdfast-agent
    app.kubernetes.io/part-of: holdfast
    app.kubernetes.io/version: 0.2.0
  namespace: holdfast-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdfast-operator
  labels:
    app.kubernetes.io/instance: holdfast
    app.kubernetes.io/name: holdfast-operator
    app.kubernetes.io/part-of: holdfast
    app.kubernetes.io/version: 0.2.0
rules:
- {apiGroups: [holdfast.dev], resources: [vippools, bgppeers], verbs: [get, list, watch]}
- {apiGroups: [holdfast.dev], resources: [vipassignments], verbs: [list, watch, create, patch, delete]}
- {apiGroups: [holdfast.dev], resources: [vipnodes], verbs: [list, watch, delete]}
- {apiGroups: [holdfast.dev], resources: [vippools/status, vipassignments/status, vipnodes/status, bgppeers/status], verbs: [patch]}
- {apiGroups: [""], resources: [services], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [services/status], verbs: [patch]}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
- {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
- {apiGroups: [""], resources: [events], verbs: [create]}
- {apiGroups: [networking.k8s.io], resources: [servicecidrs, networkpolicies], verbs: [list, watch]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [cilium-config], verbs: [list, watch]}
- {apiGroups: [cilium.io], resources: [ciliumnodes], verbs: [list, watch, patch]}
- {apiGroups: [cilium.io], resources: [ciliumegressgatewaypolicies], verbs: [list, watch, create, patch, delete]}
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [ciliumnodes.cilium.io, ciliumegressgatewaypolicies.cilium.io]
  verbs: [list, watch]
# The operator brings its own definitions up to its release.
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [vippools.holdfast.dev, vipassignments.holdfast.dev, vipnodes.holdfast.dev, bgppeers.holdfast.dev]
  verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdfast-agent
  labels:
    app.kubernetes.io/instance: holdfast
    app.kubernetes.io/name: holdfast-agent
    app.kubernetes.io/part-of: holdfast
    app.kubernetes.io/version: 0.2.0
rules:
- {apiGroups: [holdfast.dev], resources: [vipassignments], verbs: [get, list, watch]}
- {apiGroups: [holdfast.dev], resources: [vipassignments/status], verbs: [patch]}
- {apiGroups: [holdfast.dev], resources: [vipnodes], verbs: [list, watch, create, patch]}
- {apiGroups: [holdfast.dev], resources: [bgppeers], verbs: [list, watch]}
- {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
# These are used only while an address selects pods for egress.
- {apiGroups: [""], resources: [pods, namespaces], verbs: [list, watch]}
- {apiGroups: [crd.projectcalico.org], resources: [ippools], verbs: [list, watch]}
- {apiGroups: [cilium.io], resources: [ciliumnodes], verbs: [list, watch]}
- {apiGroups: [""], resources: [services], verbs: [list, watch]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
- {nonResourceURLs: [/readyz], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdfast-view
  labels:
    app.kubernetes.io/instance: holdfast
    app.kubernetes.io/name: holdfast-view
    app.kubernetes.io/part-of: holdfast
    app.kubernetes.io/version: 0.2.0
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
- {apiGroups: [holdfast.dev], resources: [vippools, vipassignments, vipnodes, bgppeers], verbs: [get, list, watch]}
# The plugin reads from it which namespace Holdfast is in.
- {apiGroups: [rbac.authorization.k8s.io], resources: [clusterrolebindings], resourceNames: [holdfast-operator], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: holdfast-operator
  labels:
    app.kubernetes.io/instance: holdfast
    app.kubernetes.io/name: holdfast-operator
    app.kubernetes.io/part-of: holdfast
    app.kubernetes.io/version: 0.2.0
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: holdfast-operator}
subjects:
- {kind: ServiceAccount, name: holdfast-operator, namespace: holdfast-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: holdfast-agent
  labels:
    app.kubernetes.io/instance: holdfast
    app.kubernetes.io/name: holdfast-agent
    app.kubernetes.io/part-of: holdfast
    app.kubernetes.io/version: 0.2.0
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: holdfast-agent}
subjects:
- {kind: ServiceAccount, name: holdfast-agent, namespace: holdfast-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: holdfast-operator
  labels:
    app.kubernetes.io/instance: holdfast
    app.kubernetes.io/name: holdfast-operator
    app.kubernetes.io/part-of: holdfast
    app.kubernetes.io/version: 0.2.0
  namespace: holdfast-system
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch, create, patch, delete]}
- {apiGroups: [apps], resources: [deployments], resourceNames: [holdfast-operator], verbs: [get]}
- {apiGroups: [apps], resources: [deployments/scale], resourceNames: [holdfast-operator], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: holdfast-agent
  labels:
    app.kubernetes.io/instance: holdfast
    app.kubernetes.io/name: holdfast-agent
    app.kubernetes.io/part-of: holdfast
    app.kubernetes.io/version: 0.2.0
  namespace: holdfast-system
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, patch]}
# For BGP passwords.
- {apiGroups: [""], resources: [secrets], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: holdfast-operator
  labels:
    app.kubernetes.io/instance: holdfast
    app.kubernetes.io/name: holdfast-operator
    app.kubernetes.io/part-of: holdfast
    app.kubernetes.io/version: 0.2.0
  namespace: holdfast-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdfast-operator}
subjects:
- {kind: ServiceAccount, name: holdfast-operator, namespace: holdfast-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: holdfast-agent
  labels:
    app.kubernetes.io/instance: holdfast
    app.kubernetes.io/name: holdfast-agent
    app.kubernetes.io/part-of: holdfast
    app.kubernetes.io/version: 0.2.0
  namespace: holdfast-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdfast-agent}
subjects:
- {kind: ServiceAccount, name: holdfast-agent, namespace: holdfast-system}
