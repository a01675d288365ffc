# Every Pod of the three services reads this. It must hold no Key or Secret.
Kubernetes:
  JobsNamespace: tesferry-tasks
  Layout: single
  Storage:
    WorkspaceVolume: workspace
    volumes:
      # On the node's disk, and as large as the task's disk_gb. It needs no StorageClass.
      - {name: workspace, emptyDir: {}}
