"""The CIDR ranges in NO_PROXY, which neither urllib nor botocore understands."""

import urllib.request
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit


def is_in_no_proxy_range(url: str) -> bool:
    """As in curl, a range matches a host that is written as an address. No name is looked up."""
    for item in urllib.request.getproxies().get("no", "").replace(",", " ").split():
        with suppress(ValueError):
            if ip_address(urlsplit(url).hostname or "") in ip_network(item, strict=False):
                return True
    return False
