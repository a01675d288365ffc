# demo.py fills in $endpoint and $directory.
GenericS3:
  - Endpoint: $endpoint
    Bucket: lab
    Key: demo
    Secret: demo
    Region: us-east-1
    MountedRead: {Volume: reference, Prefix: genomes/}
    MountedWrite: {Volume: results, Prefix: results/, Timeout: 60s}
Kubernetes:
  Storage:
    WorkspaceVolume: workspace
    volumes:
      - {name: workspace, persistentVolumeClaim: {claimName: workspace}}
      - {name: reference, persistentVolumeClaim: {claimName: reference}}
      - {name: results, persistentVolumeClaim: {claimName: results}}
    volumeMounts:
      - {name: reference, mountPath: "$directory/reference", readOnly: true}
      - {name: results, mountPath: "$directory/results"}
