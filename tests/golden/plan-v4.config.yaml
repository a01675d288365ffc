# With plan-v4.task.yaml and can_bind, this made plan-v4.binpb. Never make that file again: it
# stands for the plans that running tasks have stored.
MissingOutputs: warn
GenericS3:
  - Endpoint: https://s3.example.org
    Bucket: lab
    MountedRead: {Volume: reference, Prefix: genomes, Stage: bind}
    MountedWrite: {Volume: results, Prefix: results/, Timeout: 45m, Verify: size, Publish: direct}
Kubernetes:
  Storage:
    volumes:
      - {name: reference, persistentVolumeClaim: {claimName: reference}}
      - {name: results, persistentVolumeClaim: {claimName: results}}
    volumeMounts:
      - {name: reference, mountPath: /mnt/reference, subPath: v2, readOnly: true}
      - {name: results, mountPath: /mnt/results}
