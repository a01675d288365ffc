apiVersion: v1
kind: PersistentVolume
metadata:
  name: task-workspace
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 1Gi}
  claimRef: {namespace: funnel-tasks, name: task-workspace}
  hostPath: {path: /run/tesferry/workspace, type: Directory}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: task-workspace
  namespace: funnel-tasks
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
  storageClassName: ""
  volumeName: task-workspace
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: reference-pvc
spec:
  accessModes: [ReadOnlyMany]
  capacity: {storage: 1Gi}
  claimRef: {namespace: funnel-tasks, name: reference-pvc}
  hostPath: {path: /run/tesferry/reference, type: Directory}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: reference-pvc
  namespace: funnel-tasks
spec:
  accessModes: [ReadOnlyMany]
  resources:
    requests: {storage: 1Gi}
  storageClassName: ""
  volumeName: reference-pvc
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: task-results
spec:
  accessModes: [ReadWriteMany]
  capacity: {storage: 1Gi}
  claimRef: {namespace: funnel-tasks, name: task-results}
  hostPath: {path: /run/tesferry/results, type: Directory}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: task-results
  namespace: funnel-tasks
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
  storageClassName: ""
  volumeName: task-results
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: workspace
spec:
  accessModes: [ReadWriteMany]
  capacity: {storage: 1Gi}
  claimRef: {namespace: tesferry, name: workspace}
  hostPath: {path: /run/tesferry/shared, type: Directory}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: workspace
  namespace: tesferry
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
  storageClassName: ""
  volumeName: workspace
