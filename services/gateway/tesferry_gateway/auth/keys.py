"""Keys: making, finding and revoking them. The database holds only their hashes."""

import hashlib
import re
import secrets
import time
from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta

from sqlalchemy import insert, or_, select, update

from tesferry import teams
from tesferry.errors import InvalidError, TesferryError, quoted
from tesferry.v1.failure_pb2 import Reason
from tesferry_gateway.database.connections import Database
from tesferry_gateway.database.schema import keys

PREFIX = "tfk_"
# How long a gateway may rely on what it last read of a key.
CACHE_SECONDS = 0.5

_NAME = re.compile(r"\w[\w.@+-]{0,127}")


@dataclass(frozen=True)
class Key:
    """All that is known of a key. Keys of one `name` and `team` share their tasks."""

    id: str
    name: str
    team: str
    admin: bool
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None

    @property
    def status(self) -> str:
        """`active`, `expired` or `revoked`."""
        if self.revoked_at:
            return "revoked"
        return "expired" if self.expires_at and self.expires_at <= datetime.now(UTC) else "active"


_ALL_KEYS = select(*(keys.c[field.name] for field in fields(Key)))


class KeyStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(
        self,
        name: str,
        *,
        team: str = teams.DEFAULT,
        admin: bool = False,
        lifetime: timedelta | None = None,
    ) -> tuple[Key, str]:
        """The new key's record, and the key itself, which can never be read again."""
        if not _NAME.fullmatch(name):
            raise InvalidError(
                Reason.REASON_INVALID_REQUEST,
                f"{quoted(name)} cannot name a key. Use up to 128 letters, digits and . @ + - _",
            )
        now = datetime.now(UTC)
        expires_at = now + lifetime if lifetime else None
        key = Key(secrets.token_hex(6), name, team, admin, now, expires_at, None)
        secret = f"{PREFIX}{key.id}_{secrets.token_hex(24)}"
        with self._database.write() as connection:
            connection.execute(insert(keys), vars(key) | {"hash": hash_of(secret)})
        return key, secret

    def find(self, key_hash: str) -> Key | None:
        with self._database.read() as connection:
            row = connection.execute(_ALL_KEYS.where(keys.c.hash == key_hash)).first()
        return Key(*row) if row else None

    def all(self) -> list[Key]:
        with self._database.read() as connection:
            return [Key(*row) for row in connection.execute(_ALL_KEYS.order_by(keys.c.created_at))]

    def revoke(self, id_or_name: str, team: str = teams.DEFAULT) -> list[Key]:
        """Revoke one key, or all of a name in `team`. Once this returns, no gateway takes them."""
        named = or_(keys.c.id == id_or_name, (keys.c.name == id_or_name) & (keys.c.team == team))
        revoked = []
        if _NAME.fullmatch(id_or_name):
            with self._database.write() as connection:
                change = update(keys).where(named, keys.c.revoked_at.is_(None))
                connection.execute(change.values(revoked_at=datetime.now(UTC)))
                revoked = [Key(*row) for row in connection.execute(_ALL_KEYS.where(named))]
        if not revoked:
            raise TesferryError(
                Reason.REASON_NOT_FOUND,
                f"no key has that id, or that name in the team {quoted(team)}. See "
                "`tesferry keys list`, and give --team for another team's name.",
            )
        time.sleep(CACHE_SECONDS)
        return revoked


def hash_of(secret: str) -> str:
    """A key has 192 random bits, so a fast hash protects it as well as a slow one would."""
    return hashlib.sha256(secret.encode()).hexdigest()
