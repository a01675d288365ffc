"""Handing queued tasks on, to Kubernetes or to this machine, and recording how they end."""
