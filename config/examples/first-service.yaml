# Put free addresses of your nodes' subnet here.
apiVersion: holdfast.dev/v1alpha1
kind: VipPool
metadata:
  name: lan
spec:
  addresses: [192.0.2.64/27]
---
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  type: LoadBalancer
  selector: {app: web}
  ports:
  - {port: 80, targetPort: 8080}
