"""The proxy variables.

libcurl can read them too, but it ignores upper-case HTTP_PROXY, and the address guard must know
beforehand whether a connection goes to a proxy.
"""

import urllib.request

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
    if "://" in proxy and not proxy.lower().startswith("http://"):
        raise StorageError(
            Reason.REASON_INVALID_CONFIG,
            f"{origin.scheme.upper()}_PROXY must be an http:// URL. No other kind is supported.",
        )
    return proxy
