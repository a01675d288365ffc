GenericS3:
  - Bucket: analysis-data
    Region: us-east-1
    MountedRead:
      Volume: genomes
      Prefix: genomes/
      Stage: bind
    MountedWrite:
      Volume: results
      Prefix: results/
      Publish: direct # Mountpoint has neither rename nor chmod.
      Timeout: 10m
Kubernetes:
  JobsNamespace: tesferry-tasks
  Storage:
    WorkspaceVolume: workspace
    volumes:
      - name: genomes
        persistentVolumeClaim:
          claimName: genomes
      - name: results
        persistentVolumeClaim:
          claimName: results
    volumeMounts:
      - {name: genomes, mountPath: /mnt/genomes, readOnly: true}
      - {name: results, mountPath: /mnt/results}
    volumeClaimTemplates:
      - metadata:
          name: workspace
        spec:
          accessModes: [ReadWriteOnce]
          resources:
            requests:
              storage: "{{.DiskGb}}Gi"
