# Only Pods labelled as clients reach the services, and only labelled namespaces their metrics.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: services
spec:
  podSelector:
    matchExpressions:
      - {key: tesferry/service, operator: Exists}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {tesferry/client: "true"}
      ports:
        - port: grpc
    - from:
        - namespaceSelector:
            matchLabels: {tesferry/metrics: "true"}
      ports:
        - port: metrics
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: workers-reach-the-verifier
spec:
  podSelector:
    matchLabels: {tesferry/service: verifier}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {tesferry/tasks: "true"}
          podSelector:
            matchLabels: {tesferry/role: worker}
            # A Pod with executors in it leaves verification to the planners.
            matchExpressions:
              - {key: tesferry/layout, operator: DoesNotExist}
        - podSelector:
            matchLabels: {tesferry/service: planner}
      ports:
        - port: grpc
