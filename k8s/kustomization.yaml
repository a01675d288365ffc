# `kubectl apply -k k8s`. To change anything, start from a directory of overlays/.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - base
