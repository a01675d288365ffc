"""From a request's Authorization header to its caller."""

import asyncio
import base64
import time
from functools import lru_cache

from tesferry.v1.config_pb2 import Config
from tesferry_gateway.auth import keys
from tesferry_gateway.auth.caller import Caller, LoginError
from tesferry_gateway.auth.keys import Key, KeyStore
from tesferry_gateway.auth.membership import Membership
from tesferry_gateway.auth.oidc import OidcLogin


class Login:
    """Accepts a key or an OIDC token, each as a Bearer token or as a Basic password."""

    def __init__(self, store: KeyStore, config: Config) -> None:
        self._store = store
        self._oidc = OidcLogin(config.gateway.oidc)
        self._membership = Membership(config)
        self._caller_of = lru_cache(1024)(self._membership.of_key)
        self._recent_reads: dict[str, tuple[float, asyncio.Future[Key | None]]] = {}

    async def caller(self, authorization: str) -> Caller:
        """Raises LoginError or NoTeamError, or ServiceError if it cannot tell."""
        secret = _secret_in(authorization)
        if secret.count(".") == 2:
            return self._membership.of_token(await self._oidc.identity(secret))
        key = await self._find(keys.hash_of(secret)) if secret.startswith(keys.PREFIX) else None
        if key is None:
            raise LoginError("the key is not known here. Check it, or ask the operator for one.")
        if (status := key.status) != "active":
            raise LoginError(f"the key {key.id} is {status}. Ask the operator for a new one.")
        return self._caller_of(key)

    async def _find(self, key_hash: str) -> Key | None:
        """A burst of requests shares one read. Only keys that exist are remembered."""
        now = time.monotonic()
        began, read = self._recent_reads.get(key_hash, (0, None))
        if read is None or now - began >= keys.CACHE_SECONDS:
            read = asyncio.ensure_future(asyncio.to_thread(self._store.find, key_hash))
            self._recent_reads[key_hash] = now, read
        key = None
        try:
            key = await read
        finally:
            if key is None:
                self._recent_reads.pop(key_hash, None)
        return key


def _secret_in(authorization: str) -> str:
    scheme, _, credentials = authorization.partition(" ")
    match scheme.lower():
        case "bearer":
            return credentials.strip()
        case "basic":
            try:
                return base64.b64decode(credentials).decode().partition(":")[2].strip()
            except ValueError:
                raise LoginError("the Basic login is not the base64 of USER:KEY.") from None
    raise LoginError(
        "a key is required. Send it in the Authorization header, as a Bearer token or as a Basic "
        "password. The operator makes one with `tesferry keys create NAME`."
    )
