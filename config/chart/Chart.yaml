apiVersion: v2
name: holdfast
description: Virtual IPs for LoadBalancer Services, the control plane and egress
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.31.0-0"
