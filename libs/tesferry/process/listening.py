"""Where an HTTP server listens."""

import socket


def listen_address(listen: str) -> tuple[str, int]:
    """The host and port of HOST:PORT. As for gRPC, either wildcard means IPv4 and IPv6 both."""
    host, _, port = listen.rpartition(":")
    host = host.strip("[]")
    if host in ("0.0.0.0", "::"):
        host = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    return host, int(port)
