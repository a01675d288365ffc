apiVersion: v1
kind: ServiceAccount
metadata:
  name: verifier
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: verifier
spec:
  selector:
    matchLabels: {tesferry/service: verifier}
  template:
    metadata:
      labels: {tesferry/service: verifier}
    spec:
      serviceAccountName: verifier
      containers:
        - name: service
          args: [verifier]
          resources:
            requests: {cpu: 100m, memory: 256Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: verifier
spec:
  clusterIP: None # Callers get every replica's address, and take turns among them.
  selector: {tesferry/service: verifier}
  ports:
    - {name: grpc, port: 7443}
    - {name: metrics, port: 9090}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: verifier
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: verifier}
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: AverageValue, averageValue: 500m}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: verifier
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {tesferry/service: verifier}
