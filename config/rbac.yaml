# Generated from chart/templates/rbac.yaml by `make generate`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: holdfast-operator
  namespace: holdfast-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: holdfast-agent
  namespace: holdfast-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdfast-operator
rules:
- {apiGroups: [holdfast.dev], resources: [vippools, bgppeers], verbs: [get, list, watch]}
- {apiGroups: [holdfast.dev], resources: [vipassignments], verbs: [list, watch, create, patch, delete]}
- {apiGroups: [holdfast.dev], resources: [vipnodes], verbs: [list, watch, delete]}
- {apiGroups: [holdfast.dev], resources: [vippools/status, vipassignments/status, bgppeers/status], verbs: [patch]}
- {apiGroups: [""], resources: [services], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [services/status], verbs: [patch]}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
- {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
- {apiGroups: [""], resources: [events], verbs: [create]}
- {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list, watch]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
- {apiGroups: [cilium.io], resources: [ciliumnodes], verbs: [list, watch, patch]}
- {apiGroups: [cilium.io], resources: [ciliumegressgatewaypolicies], verbs: [list, watch]}
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [ciliumnodes.cilium.io, ciliumegressgatewaypolicies.cilium.io]
  verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdfast-agent
rules:
- {apiGroups: [holdfast.dev], resources: [vipassignments], verbs: [get, list, watch]}
- {apiGroups: [holdfast.dev], resources: [vipassignments/status], verbs: [patch]}
- {apiGroups: [holdfast.dev], resources: [vipnodes], verbs: [list, watch, create, patch]}
- {apiGroups: [holdfast.dev], resources: [bgppeers], verbs: [list, watch]}
- {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [list, watch]}
- {nonResourceURLs: [/readyz], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: holdfast-operator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: holdfast-operator}
subjects:
- {kind: ServiceAccount, name: holdfast-operator, namespace: holdfast-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: holdfast-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: holdfast-agent}
subjects:
- {kind: ServiceAccount, name: holdfast-agent, namespace: holdfast-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: holdfast-operator
  namespace: holdfast-system
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: holdfast-agent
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
  namespace: holdfast-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdfast-operator}
subjects:
- {kind: ServiceAccount, name: holdfast-operator, namespace: holdfast-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: holdfast-agent
  namespace: holdfast-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdfast-agent}
subjects:
- {kind: ServiceAccount, name: holdfast-agent, namespace: holdfast-system}
