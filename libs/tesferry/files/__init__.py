"""Local files: paths, wildcard patterns, confined access and digests."""
