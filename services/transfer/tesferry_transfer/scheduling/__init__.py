"""How a call's files share threads and bandwidth, and when a request is retried."""
