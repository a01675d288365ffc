"""Sign-ins to the web page, which any replica can continue.

A cookie is a random encryption key, and the database holds the person's key or token encrypted
with it. So neither reveals that key alone, and each request still passes the API's own login.
"""

import hmac
from datetime import UTC, datetime, timedelta

from cryptography.fernet import Fernet
from sqlalchemy import delete, insert, select

from tesferry_gateway.auth.keys import hash_of
from tesferry_gateway.database.connections import Database
from tesferry_gateway.database.schema import sessions

LIFETIME = timedelta(hours=12)


class Sessions:
    def __init__(self, database: Database) -> None:
        self._database = database

    def open(self, secret: str) -> str:
        """The cookie of a new session, for a key or token that has passed the login."""
        key, now = Fernet.generate_key(), datetime.now(UTC)
        cookie, sealed = key.decode().rstrip("="), Fernet(key).encrypt(secret.encode())
        row = {"hash": hash_of(cookie), "sealed": sealed, "expires_at": now + LIFETIME}
        with self._database.write() as connection:
            connection.execute(delete(sessions).where(sessions.c.expires_at <= now))
            connection.execute(insert(sessions), row)
        return cookie

    def secret_of(self, cookie: str) -> str:
        """The key or token that a session was opened with. Empty if there is no such session."""
        is_open = sessions.c.hash == hash_of(cookie), sessions.c.expires_at > datetime.now(UTC)
        with self._database.read() as connection:
            sealed = connection.scalar(select(sessions.c.sealed).where(*is_open))
        return Fernet(f"{cookie}=").decrypt(sealed).decode() if sealed else ""

    def close(self, cookie: str) -> None:
        with self._database.write() as connection:
            connection.execute(delete(sessions).where(sessions.c.hash == hash_of(cookie)))


def form_token(cookie: str) -> str:
    """What a session's forms carry. Another site's page cannot read it or work it out."""
    return hmac.new(cookie.encode(), b"form", "sha256").hexdigest()
