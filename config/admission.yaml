# Generated from chart/templates/admission.yaml by `make generate`.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-agent
  labels:
    app.kubernetes.io/instance: holdfast
    app.kubernetes.io/name: holdfast-agent
    app.kubernetes.io/part-of: holdfast
    app.kubernetes.io/version: 0.2.0
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
    - {apiGroups: [coordination.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [leases]}
    - {apiGroups: [holdfast.dev], apiVersions: [v1alpha1], operations: [CREATE, UPDATE], resources: [vipnodes, vipassignments/status]}
  matchConditions:
  - name: agent
    expression: request.userInfo.username == 'system:serviceaccount:holdfast-system:holdfast-agent'
  variables:
  - name: node
    expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
  - {name: kind, expression: request.resource.resource}
  - {name: new, expression: dyn(object)}
  - {name: old, expression: dyn(oldObject)}
  - {name: newLabels, expression: "variables.new.metadata.?labels.orValue({})"}
  - {name: oldLabels, expression: "variables.old.metadata.?labels.orValue({})"}
  - {name: newNotes, expression: "variables.new.metadata.?annotations.orValue({})"}
  - {name: oldNotes, expression: "variables.old.metadata.?annotations.orValue({})"}
  validations:
  - message: an agent needs the token of a pod, which names its node
    expression: variables.node != ''
  - message: an agent may write only its own Node and its own VipNode
    expression: "!(variables.kind in ['nodes', 'vipnodes']) || variables.new.metadata.name == variables.node"
  - message: an agent may change only Holdfast's labels on its Node
    expression: >-
      variables.kind != 'nodes' || [variables.newLabels, variables.oldLabels].all(labels, labels.all(key,
        key.startsWith('has-ip.holdfast.dev/') || key == 'kube-vip.io/has-ip' ||
        variables.newLabels[?key] == variables.oldLabels[?key]))
  - message: an agent may change only its own annotations on its Node
    expression: >-
      variables.kind != 'nodes' || [variables.newNotes, variables.oldNotes].all(notes, notes.all(key,
        key in ['holdfast.dev/addresses', 'holdfast.dev/restored'] ||
        variables.newNotes[?key] == variables.oldNotes[?key]))
  - message: an agent may not change its Node's spec, owners or finalizers
    expression: >-
      variables.kind != 'nodes' || (variables.new.?spec == variables.old.?spec &&
        variables.new.metadata.?ownerReferences == variables.old.metadata.?ownerReferences &&
        variables.new.metadata.?finalizers == variables.old.metadata.?finalizers)
  - message: an agent may write only its own Lease
    # The Lease of a node with a very long name ends in a hash.
    expression: >-
      variables.kind != 'leases' || (variables.new.spec.?holderIdentity.orValue('') == variables.node &&
        (size(variables.node) > 248 ? variables.new.metadata.name.startsWith('node.' + variables.node.substring(0, 232))
          : variables.new.metadata.name == 'node.' + variables.node))
  - message: an agent may report only on assignments that name its node
    expression: >-
      variables.kind != 'vipassignments' ||
        variables.node in [variables.old.spec.?holder.orValue(''), variables.old.spec.?successor.orValue('')] ||
        variables.node in variables.old.spec.?standbys.orValue([]) || variables.node in variables.old.spec.?previous.orValue([])
  - message: an agent may not report for another node
    expression: >-
      variables.kind != 'vipassignments' || (
        variables.new.?status.?holder.orValue('') in ['', variables.node, string(variables.old.?status.?holder.orValue(''))] &&
        variables.new.?status.?standIn.?node.orValue('') in ['', variables.node, string(variables.old.?status.?standIn.?node.orValue(''))] &&
        variables.new.?status.?announcedBy.orValue({}).all(node, node == variables.node || node in variables.old.?status.?announcedBy.orValue({})) &&
        variables.new.?status.?draining.orValue({}).all(node, node == variables.node ||
          variables.new.status.draining[?node] == variables.old.?status.?draining[?node]) &&
        variables.new.?status.?releasedBy.orValue([]).all(node, node == variables.node || node in variables.old.?status.?releasedBy.orValue([])))
  - message: only the planned holder may report a new address for a Service
    expression: >-
      variables.kind != 'vipassignments' || variables.node == variables.old.spec.?holder.orValue('') || (
        variables.new.?status.?lease.?replacement.orValue('') in ['', string(variables.old.?status.?lease.?replacement.orValue(''))] &&
        variables.new.?status.?upnp.?outsideAddress.orValue('') in ['', string(variables.old.?status.?upnp.?outsideAddress.orValue(''))])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-agent
  labels:
    app.kubernetes.io/instance: holdfast
    app.kubernetes.io/name: holdfast-agent
    app.kubernetes.io/part-of: holdfast
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: holdfast-agent
  validationActions: [Deny]
