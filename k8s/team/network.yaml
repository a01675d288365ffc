# A worker that was broken into would take the node's role, or make a Pod that does.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: workers-reach-no-metadata-service
spec:
  podSelector: {}
  policyTypes: [Egress]
  egress:
    - to:
        - ipBlock: {cidr: 0.0.0.0/0, except: [169.254.0.0/16]}
        - ipBlock: {cidr: "::/0", except: ["fe80::/10", "fd00:ec2::/32"]}
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
