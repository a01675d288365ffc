"""The verifier: proves that published files are in their buckets."""
