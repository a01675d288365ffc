"""The gateway: a GA4GH TES server over the public gRPC API."""
