# Generated from chart/templates/namespace.yaml by `make generate`.
apiVersion: v1
kind: Namespace
metadata:
  name: holdfast-system
  labels:
    # Host networking, a host path and NET_ADMIN are beyond the baseline level of Pod Security.
    app.kubernetes.io/instance: holdfast
    app.kubernetes.io/name: holdfast
    app.kubernetes.io/part-of: holdfast
    app.kubernetes.io/version: 0.2.0
    pod-security.kubernetes.io/enforce: privileged
