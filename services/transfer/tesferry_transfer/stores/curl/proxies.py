"""The proxy variables.

libcurl can read them too, but it ignores upper-case HTTP_PROXY, and the address guard must know
beforehand whether a connection goes to a proxy.
"""

import urllib.request
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit

from tesferry.errors import StorageError
from tesferry.v1.failure_pb2 import Reason
from tesferry_transfer.stores.curl.request import Origin


def proxy_for(origin: Origin) -> str:
    """The URL of the proxy for a server, or "" if it is reached directly."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(origin.scheme, "")
    if not proxy or urllib.request.proxy_bypass(origin.authority):
        return ""
    if _is_in_range(urlsplit(f"//{origin.authority}").hostname or "", proxies.get("no", "")):
        return ""
    if "://" in proxy and not proxy.lower().startswith("http://"):
        raise StorageError(
            Reason.REASON_INVALID_CONFIG,
            f"{origin.scheme.upper()}_PROXY must be an http:// URL. No other kind is supported.",
        )
    return proxy


def _is_in_range(host: str, no_proxy: str) -> bool:
    """As in curl, a range matches a host that is written as an address. No name is looked up."""
    for item in no_proxy.replace(",", " ").split():
        with suppress(ValueError):
            if ip_address(host) in ip_network(item, strict=False):
                return True
    return False
