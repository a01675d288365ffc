GenericS3:
  - Bucket: analysis-data
    Region: us-east-1
    MountedRead:
      Volume: bucket
      SubPath: genomes
      Prefix: genomes/
      Stage: bind
    MountedWrite:
      Volume: bucket
      SubPath: results
      Prefix: results/
      Publish: direct # Mountpoint has neither rename nor chmod.
      Timeout: 10m
Kubernetes:
  JobsNamespace: tesferry-tasks
  Storage:
    WorkspaceVolume: workspace
    volumes:
      - name: bucket
        persistentVolumeClaim:
          claimName: analysis-data
    volumeMounts:
      - {name: bucket, mountPath: /mnt/genomes, subPath: genomes, readOnly: true}
      - {name: bucket, mountPath: /mnt/results, subPath: results}
    volumeClaimTemplates:
      - metadata:
          name: workspace
        spec:
          accessModes: [ReadWriteOnce]
          resources:
            requests:
              storage: "{{.DiskGb}}Gi"
