"""The transfer service: copies files between a workspace and the stores."""
