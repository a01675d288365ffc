"""Kubernetes access, task records and manifests, for the controller and the worker."""
