apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
  namespace: tesferry
spec:
  replicas: 2
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 25%, maxUnavailable: 25%}}
  template:
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {}
          matchLabelKeys: [pod-template-hash]
      containers:
        - name: service
          env:
            - name: TESFERRY_DATABASE
              value: null
              valueFrom:
                secretKeyRef: {name: tesferry-database, key: url}
          volumeMounts:
            - {mountPath: /var/lib/tesferry, $patch: delete}
      volumes:
        - {name: database, $patch: delete}
