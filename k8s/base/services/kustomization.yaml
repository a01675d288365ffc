apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tesferry
resources:
  - namespace.yaml
  - certificates.yaml
  - planner.yaml
  - transfer.yaml
  - verifier.yaml
  - network.yaml
configMapGenerator:
  - name: config
    files:
      - config.yaml
patches:
  - path: every-service.yaml
    target:
      kind: Deployment
  - path: store-access.yaml
    target:
      kind: Deployment
      name: transfer|verifier
configurations:
  - image-fields.yaml
