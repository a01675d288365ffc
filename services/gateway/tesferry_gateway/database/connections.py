"""The database: its connections, and the locks that let one replica at a time dispatch tasks.

Its errors are translated here, once. Each lock ends with its process.
"""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Self

from alembic import command
from alembic.config import Config as AlembicConfig
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from alembic.util import CommandError
from sqlalchemy import (
    URL,
    Connection,
    NullPool,
    create_engine,
    delete,
    event,
    exc,
    func,
    insert,
    make_url,
    select,
)

from tesferry import InvalidError, ServiceError
from tesferry.errors import quoted
from tesferry.files.locks import try_lock
from tesferry.process.clock import Backoff
from tesferry.state_paths import nearest_existing
from tesferry.v1.failure_pb2 import Reason
from tesferry_gateway.database.schema import write_checks

_CONNECTIONS = 20
_WAIT_SECONDS = 30
_SQLITE_HEADER = b"SQLite format 3\0"
_CHECKED_BYTES = 32 * 1024
# InternalError is PostgreSQL's for a transaction that it has ended.
_OUTAGES = (exc.OperationalError, exc.InterfaceError, exc.InternalError, exc.TimeoutError)
_MIGRATION_LOCK = 0x7465_7366_0001
# A server that vanishes without closing its connections must not hang the gateway.
_POSTGRESQL_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "tcp_user_timeout": "30000",
    "application_name": "tesferry",
}
_DISPATCHER_LOCK = 0x7465_7366_0002
_SOLE_LOCK = 0x7465_7366_0003
_SILENCE = "30s"


class Database:
    """SQLite or PostgreSQL, migrated to this release's schema. Any thread may use it.

    A database that is unreachable, full or busy raises ServiceError with REASON_UNAVAILABLE.
    `revision` is the schema to migrate to. With None, nothing is created or migrated. Only a
    replica migrates while a gateway of another release runs, since it has come to replace that.
    """

    def __init__(
        self, url: str, revision: str | None = "head", *, is_replica: bool = False
    ) -> None:
        parsed = _parse(url)
        if (
            not revision
            and parsed.drivername == "sqlite"
            and not os.path.isfile(parsed.database or "")
        ):
            raise no_database()
        self.file = _private_file(parsed) if parsed.drivername == "sqlite" else None
        self.engine = create_engine(
            parsed,
            isolation_level="AUTOCOMMIT",  # `write` begins transactions, so a read needs none.
            hide_parameters=True,
            pool_size=_CONNECTIONS,
            max_overflow=0,
            pool_timeout=_WAIT_SECONDS,
            pool_use_lifo=True,
            pool_pre_ping=not self.file,
        )
        if self.file:
            event.listen(self.engine, "connect", _configure_sqlite)
        # SQLite's own lock makes writers sleep and try again, which starves some under load.
        self._write_lock = threading.Lock() if self.file else nullcontext()
        try:
            if revision:
                self._migrate(revision, is_replica=is_replica and not self.file)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """A connection on which each statement is its own transaction."""
        try:
            with self.engine.connect() as connection:
                yield connection
        except _OUTAGES as error:
            raise _unavailable(error) from None

    @contextmanager
    def write(self, idle_seconds: int = 20) -> Iterator[Connection]:
        """One transaction, which is durable when the block ends, and undone if it raises.

        PostgreSQL ends one that is idle for so long, or a lost replica would keep its locks.
        """
        bounded = f"BEGIN; SET LOCAL idle_in_transaction_session_timeout = '{idle_seconds}s'"
        with self._write_lock, self.read() as connection, connection.begin():
            connection.exec_driver_sql("BEGIN IMMEDIATE" if self.file else bounded)
            yield connection

    @contextmanager
    def snapshot(self) -> Iterator[Connection]:
        """A connection that reads the database as it is now, and holds up no writer."""
        repeatable = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
        try:
            with self.read() as connection, connection.begin():
                connection.exec_driver_sql("BEGIN" if self.file else repeatable)
                yield connection
        except exc.DatabaseError as error:
            raise _bad_setting(f"cannot be read: {_cause(error)}.") from None

    def check_writable(self) -> None:
        """Write as much as a task does. SQLite would skip bytes that have not changed."""
        with self.write() as connection:
            connection.execute(delete(write_checks))
            connection.execute(insert(write_checks), {"filler": os.urandom(_CHECKED_BYTES)})

    def _migrate(self, revision: str, *, is_replica: bool) -> None:
        try:
            with self.write() as connection:
                if not self.file:  # Replicas start together.
                    connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
                alembic = AlembicConfig(attributes={"connection": connection})
                alembic.set_main_option("script_location", "tesferry_gateway.database:migrations")
                current = MigrationContext.configure(connection).get_current_revision()
                is_current = current in (
                    None,
                    ScriptDirectory.from_config(alembic).get_current_head(),
                )
                if not (is_current or is_replica) and self._has_gateway(connection):
                    raise _bad_setting(
                        "a gateway of another release is using it.",
                        "Let its tasks end, and stop it.",
                    )
                command.upgrade(alembic, revision)
        except CommandError:
            raise InvalidError(
                Reason.REASON_UNSUPPORTED_VERSION,
                "a later release, or another program, made its schema. Run that release, or name "
                "another database.",
                field="Gateway.Database",
            ) from None
        except exc.DatabaseError as error:
            raise _bad_setting(f"cannot be set up: {_cause(error)}.", "Name another.") from None

    def _has_gateway(self, connection: Connection) -> bool:
        if not self.file:
            return not connection.scalar(select(func.pg_try_advisory_xact_lock(_DISPATCHER_LOCK)))
        with _file_lock(f"{self.file}-gateway") as is_free:
            return not is_free


def check_access(url: str) -> None:
    """Raise as opening the database would, but create and migrate nothing."""
    parsed = _parse(url)
    if parsed.drivername == "sqlite":
        path = Path(parsed.database or "").resolve()
        nearest = nearest_existing(path)
        if nearest.is_dir() == (nearest == path) or not os.access(nearest, os.R_OK | os.W_OK):
            raise _bad_setting(
                f"{quoted(str(path))} cannot be written.", "Name a file in a directory of your own."
            )
        if path.is_file():
            _check_is_sqlite(path)
        return
    try:
        create_engine(parsed, poolclass=NullPool).connect().close()
    except exc.SQLAlchemyError as error:
        raise _unavailable(error) from None


def _check_is_sqlite(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_SQLITE_HEADER)) not in (b"", _SQLITE_HEADER):
            raise _bad_setting(
                f"{quoted(str(path))} is not a SQLite database.",
                "Move it away and restore a backup, or name another file.",
            )


def no_database() -> InvalidError:
    return _bad_setting("no gateway has used it.", "Give the gateway's own --config.")


def _unavailable(error: exc.SQLAlchemyError) -> ServiceError:
    message = f"the gateway's database is unavailable: {_cause(error)}"
    return ServiceError(Reason.REASON_UNAVAILABLE, message)


def _parse(url: str) -> URL:
    try:
        parsed = make_url(url)
    except (exc.ArgumentError, ValueError):
        parsed = URL.create("unknown")
    if parsed.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        query = {**_POSTGRESQL_DEFAULTS, **parsed.query}
        return parsed.set(drivername="postgresql+psycopg", query=query)
    if (
        parsed.drivername == "sqlite"
        and not parsed.host
        and parsed.database not in (None, "", ":memory:")
    ):
        return parsed
    raise _bad_setting("must be sqlite:////PATH/FILE or postgresql://USER:PASSWORD@HOST/NAME.")


def _private_file(url: URL) -> Path:
    """Tasks hold secrets. SQLite gives its journal files the mode of this one."""
    path = Path(url.database or "").resolve()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():  # Closing any descriptor of an open database drops SQLite's locks.
            path.touch(mode=0o600)
        if path.is_file() and path.stat().st_mode & 0o077:
            os.chmod(path, 0o600)
    except OSError as error:
        raise _bad_setting(
            f"{quoted(str(path))} cannot be made a private file: {error.strerror}.",
            "Name a file in a directory of your own.",
        ) from None
    return path


def _configure_sqlite(connection: sqlite3.Connection, record: object) -> None:
    pragmas = (
        f"PRAGMA busy_timeout = {_WAIT_SECONDS * 1000}; PRAGMA journal_mode = WAL;"
        "PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;"
    )
    # Of several processes that turn a new file to WAL at once, SQLite fails some.
    Backoff(0.02, 0.1).retry(
        lambda: connection.executescript(pragmas),
        lambda error: getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"),
        _WAIT_SECONDS,
    )


def _cause(error: exc.SQLAlchemyError) -> str:
    return str(getattr(error, "orig", "all connections are in use")).strip().partition("\n")[0]


def _bad_setting(message: str, remedy: str = "") -> InvalidError:
    return InvalidError(
        Reason.REASON_INVALID_CONFIG, message, remedy=remedy, field="Gateway.Database"
    )


@contextmanager
def leadership(database: Database) -> Iterator[Callable[[], object] | None]:
    """None if another replica leads. Otherwise a check, which raises once the lock is lost.

    PostgreSQL takes the lock from a leader that goes 30 seconds without calling the check, as
    one does whose node is lost.
    """
    if database.file:
        with _file_lock(f"{database.file}-dispatcher") as is_leader:
            yield (lambda: None) if is_leader else None
        return
    with database.read() as connection:
        if not connection.scalar(select(func.pg_try_advisory_lock(_DISPATCHER_LOCK))):
            yield None
            return
        try:
            connection.execute(select(func.set_config("idle_session_timeout", _SILENCE, False)))
            yield lambda: connection.exec_driver_sql("SELECT 1").close()
        finally:
            connection.invalidate()  # Closing the session is what frees the lock.


@contextmanager
def sole_gateway(database: Database, *, runs_tasks: bool) -> Iterator[None]:
    """Refuse a second gateway on a SQLite file, or on any database if this one `runs_tasks`.

    Each would take the other's tasks for lost, or run them under its own config.
    """
    lock: AbstractContextManager[bool]
    if database.file:
        lock = _file_lock(f"{database.file}-gateway")
    else:
        lock = _session_lock(database) if runs_tasks else nullcontext(True)
    with lock as is_sole:
        if not is_sole:
            where = quoted(str(database.file or database.engine.url.database))
            raise InvalidError(
                Reason.REASON_INVALID_CONFIG,
                f"another gateway is using {where}.",
                remedy="Stop it, or give this one a database of its own. Replicas need "
                "PostgreSQL and --planner.",
                field="Gateway.Database",
            )
        yield


@contextmanager
def _session_lock(database: Database) -> Iterator[bool]:
    """Whether no other gateway has this lock or leads. A restart of PostgreSQL frees the first,
    but a gateway that outlived it is soon the leader again."""
    is_unled = func.pg_try_advisory_xact_lock(_DISPATCHER_LOCK)
    with database.read() as connection:
        try:
            yield all(
                connection.execute(select(func.pg_try_advisory_lock(_SOLE_LOCK), is_unled)).one()
            )
        finally:
            connection.invalidate()


@contextmanager
def _file_lock(path: str) -> Iterator[bool]:
    """Whether the lock was free, and is now held."""
    with open(path, "wb") as file:
        yield try_lock(file)
