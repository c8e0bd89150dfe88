apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "holdfast.clusterMetadata" (list $ "holdfast-operator") | nindent 2 }}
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
kind: Role
metadata:
  {{- include "holdfast.metadata" (list $ "holdfast-operator") | nindent 2 }}
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch, create, patch, delete]}
- {apiGroups: [apps], resources: [deployments], resourceNames: [holdfast-operator], verbs: [get]}
- {apiGroups: [apps], resources: [deployments/scale], resourceNames: [holdfast-operator], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "holdfast.clusterMetadata" (list $ "holdfast-agent") | nindent 2 }}
rules:
- {apiGroups: [holdfast.dev], resources: [vipassignments], verbs: [get, list, watch]}
- {apiGroups: [holdfast.dev], resources: [vipassignments/status], verbs: [patch]}
- {apiGroups: [holdfast.dev], resources: [vipnodes], verbs: [list, watch, create, patch]}
- {apiGroups: [holdfast.dev], resources: [bgppeers], verbs: [list, watch]}
- {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
{{- if ne (toString .Values.agent.readPods) "false" }}
# These are used only while an address selects pods for egress.
- {apiGroups: [""], resources: [pods, namespaces], verbs: [list, watch]}
- {apiGroups: [crd.projectcalico.org], resources: [ippools], verbs: [list, watch]}
- {apiGroups: [cilium.io], resources: [ciliumnodes], verbs: [list, watch]}
{{- end }}
- {apiGroups: [""], resources: [services], verbs: [list, watch]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
- {nonResourceURLs: [/readyz], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "holdfast.metadata" (list $ "holdfast-agent") | nindent 2 }}
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, patch]}
{{- $passwords := .Values.agent.passwordSecrets | default list }}
{{- range .Values.bgpPeers }}
  {{- $passwords = append $passwords .passwordSecret }}
{{- end }}
{{- $passwords = compact $passwords | uniq }}
{{- if ternary (and (eq (include "holdfast.namespace" .) "holdfast-system") (not .Values.agent.passwordSecrets)) .Values.agent.readSecrets (kindIs "invalid" .Values.agent.readSecrets) }}
# For BGP passwords.
- {apiGroups: [""], resources: [secrets], verbs: [list, watch]}
{{- else if and $passwords (ne (toString .Values.agent.readSecrets) "false") }}
- {apiGroups: [""], resources: [secrets], resourceNames: {{ toJson $passwords }}, verbs: [list, watch]}
{{- end }}
{{- range list "holdfast-operator" "holdfast-agent" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "holdfast.metadata" (list $ .) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "holdfast.clusterMetadata" (list $ .) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ . }}}
subjects:
- {kind: ServiceAccount, name: {{ . }}, namespace: {{ include "holdfast.namespace" $ }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "holdfast.metadata" (list $ .) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ . }}}
subjects:
- {kind: ServiceAccount, name: {{ . }}, namespace: {{ include "holdfast.namespace" $ }}}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdfast-view
  labels:
    {{- include "holdfast.labels" (list . "holdfast-view" (dict "rbac.authorization.k8s.io/aggregate-to-view" "true")) | nindent 4 }}
rules:
- {apiGroups: [holdfast.dev], resources: [vippools, vipassignments, vipnodes, bgppeers], verbs: [get, list, watch]}
# The plugin reads from it which namespace Holdfast is in.
- {apiGroups: [rbac.authorization.k8s.io], resources: [clusterrolebindings], resourceNames: [holdfast-operator], verbs: [get]}
{{- with .Values.viewers }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "holdfast.clusterMetadata" (list $ "holdfast-view") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: holdfast-view}
subjects:
{{ toYaml . }}
{{- end }}
