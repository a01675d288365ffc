"""gRPC plumbing that clients and services share: channels, servers, statuses and parts."""
