"""The S3 API. boto3 finds endpoints and credentials; the requests go through `stores.web`."""
