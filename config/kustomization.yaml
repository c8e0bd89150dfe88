apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- crds/bgppeers.yaml
- crds/vipassignments.yaml
- crds/vipnodes.yaml
- crds/vippools.yaml
- namespace.yaml
- rbac.yaml
- admission.yaml
- agent.yaml
- operator.yaml
# Name your own image here. docs/install.md says how to build it.
images:
- name: localhost/holdfast
  newName: localhost/holdfast
  newTag: 0.2.0
