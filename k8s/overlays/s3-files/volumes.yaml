apiVersion: v1
kind: PersistentVolume
metadata:
  name: tesferry-analysis-data
spec:
  accessModes: [ReadWriteMany]
  capacity: {storage: 1Gi} # Required, and ignored by the driver.
  storageClassName: ""
  claimRef: {namespace: tesferry-tasks, name: analysis-data}
  csi:
    driver: efs.csi.aws.com
    volumeHandle: s3files:fs-0123456789abcdef0
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: analysis-data
  namespace: tesferry-tasks
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
  storageClassName: ""
  volumeName: tesferry-analysis-data
