# For a frontend that runs executors itself: gives the standalone transfer service the
# ReadWriteMany claim `workspace` of the services' namespace. Also set
# `Transfer: {WorkspaceRoots: [/workspaces]}` in the config.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: transfer
        namespace: tesferry
      spec:
        template:
          spec:
            containers:
              - name: service
                volumeMounts:
                  - {name: workspace, mountPath: /workspaces}
            volumes:
              - name: workspace
                persistentVolumeClaim: {claimName: workspace}
