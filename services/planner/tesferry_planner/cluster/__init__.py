"""Runs tasks on Kubernetes. Only `api` imports its client, and manifests are plain data."""
