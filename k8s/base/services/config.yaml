# Every Pod of the three services reads this. It must hold no Key or Secret.
Kubernetes:
  JobsNamespace: tesferry-tasks
  Storage:
    WorkspaceVolume: workspace
    volumeClaimTemplates:
      - metadata:
          name: workspace
        spec:
          accessModes: [ReadWriteOnce]
          resources:
            requests:
              storage: "{{.DiskGb}}Gi"
