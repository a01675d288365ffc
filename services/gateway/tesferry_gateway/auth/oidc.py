"""Logins by a JWT from a configured OpenID Connect issuer."""

import asyncio
import json
import math
import time
import urllib.error
import urllib.request
from collections.abc import Iterable
from http.client import HTTPException as HttpClientError
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import jwt
import structlog

from tesferry import limits
from tesferry.documents.findings import Findings
from tesferry.errors import ServiceError, quoted
from tesferry.storage import urls
from tesferry.v1.config_pb2 import OidcIssuer
from tesferry.v1.failure_pb2 import Reason
from tesferry_gateway.auth.caller import LoginError

log = structlog.get_logger()

_REFRESH_SECONDS = 300
_REFRESH_AFTER_FAILURE_SECONDS = 30
_SECONDS_BETWEEN_FETCHES = 1
_FETCH_TIMEOUT_SECONDS = 3
_LONGEST_SUBJECT = 255  # OpenID Connect's own limit.
_CHECKS: Any = {"require": ["iss", "sub", "aud", "exp"], "verify_iat": False}
_CAUSES: dict[type[Exception], str] = {
    jwt.ExpiredSignatureError: "has expired. Engines outlive tokens, so give them a key",
    jwt.ImmatureSignatureError: "is not valid yet. Check the issuer's clock",
    jwt.InvalidAudienceError: "is meant for another audience. Ask the issuer for this gateway's",
    jwt.MissingRequiredClaimError: "lacks one of the claims sub, aud and exp",
}


class Identity(NamedTuple):
    """What a valid token says of its bearer."""

    issuer: OidcIssuer
    subject: str
    groups: frozenset[str]


class OidcLogin:
    def __init__(self, issuers: Iterable[OidcIssuer]) -> None:
        """Raises InvalidError for bad settings. No issuer is called until a token names it."""
        findings = Findings(Reason.REASON_INVALID_CONFIG)
        self._issuers: dict[str, tuple[OidcIssuer, _SigningKeys]] = {}
        for index, settings in enumerate(issuers):
            place = f"Gateway.Oidc[{index}]"
            for key, url in (("Issuer", settings.issuer), ("JwksUrl", settings.jwks_url)):
                if (url or key == "Issuer") and not _is_protected(url):
                    findings.refuse(f"{place}.{key}", "must be an https URL, or http on loopback.")
            if not settings.audience:
                findings.refuse(f"{place}.Audience", "is missing. Give the `aud` of your tokens.")
            if settings.issuer in self._issuers:
                findings.refuse(f"{place}.Issuer", "is listed twice. Keep one entry.")
            self._issuers[settings.issuer] = settings, _SigningKeys(settings)
        findings.check()

    async def identity(self, token: str) -> Identity:
        try:
            unverified = jwt.decode_complete(token, options={"verify_signature": False})
            issuer = unverified["payload"].get("iss")
            if not isinstance(issuer, str) or issuer not in self._issuers:
                raise LoginError("the token's issuer is not in this gateway's Gateway.Oidc.")
            settings, keys = self._issuers[issuer]
            key = await keys.find(unverified["header"].get("kid"))
            # The key decides the algorithm. The token's own header is not trusted with that.
            claims = jwt.decode(
                token, key, [key.algorithm_name], _CHECKS, audience=settings.audience, issuer=issuer
            )
        except jwt.PyJWTError as error:
            cause = _CAUSES.get(type(error), "is malformed, or its signature is wrong")
            raise LoginError(f"the token {cause}.") from None
        subject = claims["sub"]
        if not (0 < len(subject) <= _LONGEST_SUBJECT and subject.isprintable()):
            raise LoginError(f"the token's sub must be 1 to {_LONGEST_SUBJECT} characters of text.")
        listed = claims.get(groups_claim(settings))
        groups = listed if isinstance(listed, list) else [listed]  # AD FS sends a sole one as text.
        return Identity(settings, subject, frozenset(g for g in groups if isinstance(g, str)))


def groups_claim(issuer: OidcIssuer) -> str:
    return issuer.groups_claim or "groups"


class _SigningKeys:
    """One issuer's public keys. While it is out of reach, those that it last gave stay valid."""

    def __init__(self, settings: OidcIssuer) -> None:
        self._settings = settings
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._fetching = asyncio.Lock()
        self._last_fetch = self._next_refresh = -math.inf
        self._last_fetch_failed = False

    async def find(self, key_id: str | None) -> jwt.PyJWK:
        """An unknown id may be a new key, so it causes a fetch, which all who wait share."""
        asked = time.monotonic()
        if key_id not in self._keys or asked > self._next_refresh:
            self._next_refresh = asked + _REFRESH_AFTER_FAILURE_SECONDS
            async with self._fetching:
                if self._last_fetch < asked:
                    await self._refresh()
        if key := self._keys.get(key_id):
            return key
        if self._last_fetch_failed:
            raise ServiceError(
                Reason.REASON_UNAVAILABLE,
                f"the keys of {quoted(self._settings.issuer)} cannot be fetched. Try again.",
            )
        raise LoginError("the token is signed with a key that its issuer does not list.")

    async def _refresh(self) -> None:
        await asyncio.sleep(max(0, self._last_fetch + _SECONDS_BETWEEN_FETCHES - time.monotonic()))
        self._last_fetch = time.monotonic()
        try:
            self._keys = await asyncio.to_thread(_fetch_keys, self._settings)
        except (OSError, HttpClientError, ValueError, jwt.PyJWTError) as error:
            log.warning("cannot fetch OIDC keys", issuer=self._settings.issuer, cause=str(error))
            self._last_fetch_failed = True
        else:
            self._last_fetch_failed = False
            self._next_refresh = self._last_fetch + _REFRESH_SECONDS


def _fetch_keys(settings: OidcIssuer) -> dict[str | None, jwt.PyJWK]:
    """By key id. A token that names no key can only mean an issuer's sole key."""
    url = settings.jwks_url
    if not url:
        discovery = _fetch_json(f"{settings.issuer.rstrip('/')}/.well-known/openid-configuration")
        url = str(discovery.get("jwks_uri"))
        if discovery.get("issuer") != settings.issuer or not _is_protected(url):
            raise ValueError("its discovery document names another issuer, or no https jwks_uri")
    keys = [
        key
        for key in jwt.PyJWKSet.from_dict(_fetch_json(url)).keys
        if key.key_type != "oct" and key.public_key_use in (None, "sig")
    ]
    return {key.key_id: key for key in keys} | ({None: keys[0]} if len(keys) == 1 else {})


def _fetch_json(url: str) -> dict[str, Any]:
    try:
        with urllib.request.urlopen(url, timeout=_FETCH_TIMEOUT_SECONDS) as response:
            if not _is_protected(response.url):
                raise ValueError("it redirects away from https")
            document = json.loads(response.read(limits.MIB))
    except urllib.error.HTTPError as refusal:
        refusal.close()
        raise
    if not isinstance(document, dict):
        raise ValueError("its answer is not a JSON object")
    return document


def _is_protected(url: str) -> bool:
    """Whether nobody on the network could change what the URL answers."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    is_local = parts.scheme == "http" and urls.is_local(f"{parts.hostname}:80")
    return bool(parts.hostname) and (parts.scheme == "https" or is_local)
