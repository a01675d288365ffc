"""Staging: from the stores into a task's workspace."""
