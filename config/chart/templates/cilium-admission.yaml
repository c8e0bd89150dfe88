{{- /* Kubernetes serves this kind from 1.36 on, and before that only with a feature gate. */}}
{{- $version := "" }}
{{- range list "v1beta1" "v1" }}
  {{- if $.Capabilities.APIVersions.Has (printf "admissionregistration.k8s.io/%s/MutatingAdmissionPolicy" .) }}
    {{- $version = . }}
  {{- end }}
{{- end }}
{{- if and .Values.admissionPolicy $version }}
# Cilium's agent updates its CiliumNode from its watch's copy, and exits if that copy stays out of date for five seconds. This
# policy lets such an update through if it changes only the metadata, which Cilium replaces in every update anyway.
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  {{- include "holdfast.clusterMetadata" (list $ "holdfast-cilium") | nindent 2 }}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    resourceRules:
    - {apiGroups: [cilium.io], apiVersions: [v2], operations: [UPDATE], resources: [ciliumnodes]}
  matchConditions:
  - name: not-holdfast
    expression: "!request.userInfo.username.endsWith(':holdfast-operator')"
  - name: outdated
    expression: object.metadata.resourceVersion != oldObject.metadata.resourceVersion
  - name: only-metadata
    expression: dyn(object).?spec == dyn(oldObject).?spec
  mutations:
  - patchType: JSONPatch
    jsonPatch:
      expression: "[JSONPatch{op: 'replace', path: '/metadata/resourceVersion', value: oldObject.metadata.resourceVersion}]"
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  {{- include "holdfast.clusterMetadata" (list $ "holdfast-cilium") | nindent 2 }}
spec:
  policyName: holdfast-cilium
{{- end }}
