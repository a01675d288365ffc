"""The proxy variables.

libcurl can read them too, but it ignores upper-case HTTP_PROXY, and the address guard must know
beforehand whether a connection goes to a proxy.
"""

import urllib.request
from contextlib import suppress
from urllib.parse import quote, urlsplit

from tesferry.errors import StorageError
from tesferry.storage.no_proxy import is_in_no_proxy_range
from tesferry.v1.failure_pb2 import Reason
from tesferry_transfer.stores.curl.request import Origin


def proxy_for(origin: Origin) -> str:
    """The URL of the proxy for a server, or "" if it is reached directly."""
    proxy = urllib.request.getproxies().get(origin.scheme, "")
    if not proxy or urllib.request.proxy_bypass(origin.authority):
        return ""
    if is_in_no_proxy_range(f"//{origin.authority}"):
        return ""
    with suppress(ValueError):
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        if parts.scheme == "http" and parts.hostname:
            # libcurl would end the login at its first @, and take 1080 for the usual port.
            login, at, server = parts.netloc.rpartition("@")
            server = server if parts.port else f"{server.rstrip(':')}:80"
            return f"http://{quote(login, safe=':%')}{at}{server}"
    raise StorageError(
        Reason.REASON_INVALID_CONFIG,
        f"{origin.scheme.upper()}_PROXY must be an http:// URL, such as http://proxy:3128. No "
        "other kind is supported.",
    )
