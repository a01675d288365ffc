# One team's namespace. Use it from a kustomization of your own, which sets `namespace`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base/tasks
  - network.yaml
patches:
  # No certificate is ever written here, and the base has the cluster-wide objects.
  - target: {name: certificates|tesferry-doctor}
    patch: |
      $patch: delete
      apiVersion: rbac.authorization.k8s.io/v1
      kind: Role
      metadata: {name: any}
  # Without this label, the network policy keeps its Pods from the verifier.
  - target: {kind: Namespace}
    patch: |
      - {op: move, from: /metadata/labels/tesferry~1tasks, path: /metadata/labels/tesferry~1team}
