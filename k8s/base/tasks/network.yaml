apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: nothing-reaches-a-task
spec:
  podSelector:
    matchExpressions:
      - {key: tesferry/task, operator: Exists}
  policyTypes: [Ingress]
---
# A cloud's metadata service would give an executor the node's credentials.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: executors-reach-no-metadata-service
spec:
  podSelector:
    matchLabels: {tesferry/role: executor}
  policyTypes: [Egress]
  egress:
    - to:
        - ipBlock: {cidr: 0.0.0.0/0, except: [169.254.0.0/16]}
        - ipBlock: {cidr: "::/0", except: ["fe80::/10", "fd00:ec2::/32"]}
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: single-pods-reach-no-metadata-service
spec:
  podSelector:
    matchLabels: {tesferry/layout: single}
  policyTypes: [Egress]
  egress:
    - to:
        - ipBlock: {cidr: 0.0.0.0/0, except: [169.254.0.0/16]}
        - ipBlock: {cidr: "::/0", except: ["fe80::/10", "fd00:ec2::/32"]}
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
