# Everything under one UID, for clusters that enforce `restricted` and for root-squashed NFS.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
configMapGenerator:
  - name: config
    namespace: tesferry
    behavior: replace
    files:
      - config.yaml
patches:
  - patch: |
      apiVersion: v1
      kind: Namespace
      metadata:
        name: tesferry-tasks
        labels:
          pod-security.kubernetes.io/enforce: restricted
          pod-security.kubernetes.io/warn: restricted
