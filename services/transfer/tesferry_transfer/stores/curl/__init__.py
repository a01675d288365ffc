"""HTTP requests through libcurl, for the S3 and HTTP stores."""
