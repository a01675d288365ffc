"""The S3 API. botocore finds endpoints and keys; the requests go through `stores.curl`."""
