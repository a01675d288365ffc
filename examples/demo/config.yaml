# demo.py fills in $endpoint and $directory.
GenericS3:
  - Endpoint: $endpoint
    Bucket: lab
    Key: demo
    Secret: demo
    Region: us-east-1
    MountedRead: {Volume: scripts, Prefix: scripts/}
    MountedWrite: {Volume: results, Prefix: results/, Timeout: 60s}
Transfer:
  Cache: {Directory: "$directory/cache", MaxGiB: 1}
Kubernetes:
  Storage:
    WorkspaceVolume: workspace
    volumes:
      - {name: workspace, persistentVolumeClaim: {claimName: workspace}}
      - {name: scripts, persistentVolumeClaim: {claimName: scripts}}
      - {name: results, persistentVolumeClaim: {claimName: results}}
    volumeMounts:
      - {name: scripts, mountPath: "$directory/scripts", readOnly: true}
      - {name: results, mountPath: "$directory/results"}
