"""Google Cloud Storage and Azure Blob Storage, through their makers' SDKs."""
