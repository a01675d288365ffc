apiVersion: v1
kind: ServiceAccount
metadata:
  name: transfer
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: transfer
spec:
  selector:
    matchLabels: {tesferry/service: transfer}
  template:
    metadata:
      labels: {tesferry/service: transfer}
    spec:
      serviceAccountName: transfer
      containers:
        - name: service
          args: [transfer]
          resources:
            requests: {cpu: 100m, memory: 320Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: transfer
spec:
  clusterIP: None # Callers get every replica's address, and take turns among them.
  selector: {tesferry/service: transfer}
  ports:
    - {name: grpc, port: 7443}
    - {name: metrics, port: 9090}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: transfer
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: transfer}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: AverageValue, averageValue: 500m}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: transfer
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {tesferry/service: transfer}
