# Reads genomes from one of two views of a claim, and writes results through another claim.
GenericS3:
  - Disabled: false
    Endpoint: https://s3.example.org
    Bucket: analysis-data
    Key: storage-key
    Secret: storage-secret
    Region: us-east-1
    MountedRead: {Volume: reference-data, SubPath: genomes, Prefix: genomes/}
    MountedWrite: {Volume: result-data, Prefix: results/, Timeout: 2700s}

Kubernetes:
  JobsNamespace: funnel-tasks
  Storage:
    WorkspaceVolume: workspace
    volumes:
      - {name: workspace, persistentVolumeClaim: {claimName: task-workspace}}
      - {name: reference-data, persistentVolumeClaim: {claimName: reference-pvc}}
      - {name: result-data, persistentVolumeClaim: {claimName: task-results}}
    volumeMounts:
      - {name: reference-data, mountPath: /mnt/reference, readOnly: true, subPath: genomes}
      - {name: reference-data, mountPath: /mnt/annotations, readOnly: true, subPath: annotations}
      - {name: result-data, mountPath: /mnt/results}
