# The TES server: one replica, with SQLite on a claim of the default StorageClass. For several
# replicas, list components/gateway-postgresql after this one.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - gateway.yaml
  - network.yaml
