"""`drs:` inputs, from servers of the GA4GH Data Repository Service."""
