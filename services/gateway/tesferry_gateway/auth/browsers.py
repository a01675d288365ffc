"""Keeps web pages out: those of other sites, and those that rebind their own name to this port."""

import ipaddress
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request

from tesferry.errors import quoted


def refuse_other_sites(request: Request) -> None:
    """A browser adds a remembered Basic login to any page's request, but says whose page it is."""
    if site := request.headers.get("sec-fetch-site"):
        is_own = site in ("same-origin", "none")
    else:
        origin = request.headers.get("origin")
        is_own = origin is None or origin.partition("://")[2] == request.headers.get("host")
    if not is_own:
        raise HTTPException(403, "requests from another site's web page are refused.")


def refuse_host_names(request: Request) -> None:
    """DNS rebinding needs a name that the page's author controls, which an address is not."""
    header = request.headers.get("host", "localhost")
    if not _is_address_or_localhost(header):
        raise HTTPException(
            400,
            f"the host {quoted(header)} is not trusted. Call this gateway as localhost or by its "
            "address. Behind a proxy, start it with --insecure and without --no-auth.",
        )


@lru_cache(maxsize=16)  # Every poll comes here, with the same header.
def _is_address_or_localhost(host_header: str) -> bool:
    try:
        if (host := urlsplit(f"//{host_header}").hostname) != "localhost":
            ipaddress.ip_address(host or "")
    except ValueError:
        return False
    return True
