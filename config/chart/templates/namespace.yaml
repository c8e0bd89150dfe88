apiVersion: v1
kind: Namespace
metadata:
  name: holdfast-system
  labels:
    # Host networking, a host path and NET_ADMIN are beyond the baseline level.
    pod-security.kubernetes.io/enforce: privileged
