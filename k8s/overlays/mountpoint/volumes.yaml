apiVersion: v1
kind: PersistentVolume
metadata:
  name: tesferry-analysis-data
spec:
  accessModes: [ReadWriteMany]
  capacity: {storage: 1Gi} # Required, and ignored by the driver.
  storageClassName: ""
  claimRef: {namespace: tesferry-tasks, name: analysis-data}
  mountOptions:
    - region us-east-1
    - allow-overwrite
    - allow-delete
    - allow-other # An executor of any UID reads bound inputs.
  csi:
    driver: s3.csi.aws.com
    volumeHandle: tesferry-analysis-data
    volumeAttributes:
      bucketName: analysis-data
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
