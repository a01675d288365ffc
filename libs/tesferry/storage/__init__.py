"""Where objects live: storage URLs, mounted routes and S3 credentials."""
