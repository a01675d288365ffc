"""Runs submitted tasks on Kubernetes."""
