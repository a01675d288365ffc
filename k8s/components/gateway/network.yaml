# The gateway's port is plain HTTP, so only the namespace that you label, your proxy's, reaches it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: proxies-reach-the-gateway
  namespace: tesferry
spec:
  podSelector:
    matchLabels: {tesferry/service: gateway}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {tesferry/proxy: "true"}
      ports:
        - port: http
