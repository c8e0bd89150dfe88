apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-vip-ds
  namespace: kube-system
  labels: {app.kubernetes.io/managed-by: Helm}
spec:
  template:
    spec:
      containers:
      - name: kube-vip
        image: ghcr.io/kube-vip/kube-vip:v1.2.0
        args: [manager]
        env:
        - {name: vip_arp, value: true}
        - {name: port, value: 6443}
        - {name: vip_interface, value: bond0}
        - {name: vip_interface, value: eth0}
        - {name: vip_nodename, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        - {name: vip_cidr, value: "32"}
        - {name: cp_enable, value: "true"}
        - {name: svc_enable, value: "true"}
        - {name: vip_leaseduration, value: "5"}
        - {name: lb_enable, value: "true"}
        - {name: lb_port, value: "8443"}
        - {name: vip_ddns, value: "false"}
        - {name: vip_wireguard, value: "true"}
        - {name: address, value: 192.0.2.40}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: kubevip, namespace: kube-system}
data:
  range-global: 192.0.2.64-192.0.2.95
  cidr-team: 192.0.2.220/29
  range-team: 192.0.2.150-192.0.2.151
  skip-end-ips-in-cidr: true
  search-order: desc
---
apiVersion: v1
kind: Service
metadata:
  name: legacy
  annotations: {kube-vip.io/loadbalancerIPs: 192.0.2.130}
spec:
  type: LoadBalancer
  ports: [{port: 80}]
---
apiVersion: v1
kind: Service
metadata: {name: guest, namespace: team}
spec:
  type: LoadBalancer
  ports: [{port: 80}]
status:
  loadBalancer:
    ingress: [{ip: 192.0.2.70}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: unrelated}
