# The services and a TES server. Add ../../components/gateway-postgresql for several replicas.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
components:
  - ../../components/gateway
