"""The first schema."""

from alembic import op
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Double,
    ForeignKey,
    Integer,
    LargeBinary,
    Text,
)

revision = "1"
down_revision = None

_NUMBER = BigInteger().with_variant(Integer, "sqlite")
_TIME = DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "tasks",
        Column("number", _NUMBER, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("id", "owner", "team", "state")),
        Column("name", LargeBinary, nullable=False),
        *(Column(name, _TIME, nullable=False) for name in ("created_at", "changed_at")),
        Column("ended_at", _TIME),
        sqlite_autoincrement=True,
    )
    op.create_index("tasks_by_id", "tasks", ["id"], unique=True)
    op.create_index("tasks_by_owner", "tasks", ["owner", "team", "number"])
    op.create_index("tasks_by_team", "tasks", ["team", "number"])
    op.create_index("tasks_by_state", "tasks", ["state", "number"])
    op.create_index("tasks_by_end", "tasks", ["ended_at"])
    for table in ("requests", "logs"):
        op.create_table(table, _task_number(), Column("body", LargeBinary, nullable=False))
    op.create_table("tags", Column("digest", LargeBinary, primary_key=True), _task_number())
    op.create_table(
        "queue",
        *(Column(name, Text, primary_key=True) for name in ("team", "owner")),
        _task_number(),
        Column("size", BigInteger, nullable=False),
        Column("cores", Integer, nullable=False),
        Column("memory_gb", Double, nullable=False),
    )
    op.create_table(
        "owners",
        *(Column(name, Text, primary_key=True) for name in ("team", "owner")),
        Column("queued_tasks", Integer, nullable=False),
        Column("queued_bytes", BigInteger, nullable=False),
        Column("served_at", _TIME, nullable=False),
    )
    op.create_table(
        "attempts",
        Column("id", Text, primary_key=True),
        _task_number(primary_key=False),
        *(Column(name, Integer, nullable=False) for name in ("ordinal", "cores")),
        Column("memory_gb", Double, nullable=False),
        Column("earlier", LargeBinary, nullable=False),
        *(Column(name, _TIME) for name in ("release_at", "sent_at")),
        Column("is_submitted", Boolean, nullable=False),
        Column("runner", Text),
        Column("executors_begun", Integer, nullable=False),
        Column("checkpoint", LargeBinary),
    )
    for table in ("tags", "queue", "attempts"):
        op.create_index(f"{table}_by_task", table, ["task_number"])
    op.create_table(
        "keys",
        Column("id", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("name", "hash", "team")),
        Column("admin", Boolean, nullable=False),
        Column("created_at", _TIME, nullable=False),
        *(Column(name, _TIME) for name in ("expires_at", "revoked_at")),
    )
    op.create_index("keys_by_hash", "keys", ["hash"], unique=True)
    op.create_table(
        "sessions",
        Column("hash", Text, primary_key=True),
        Column("sealed", LargeBinary, nullable=False),
        Column("expires_at", _TIME, nullable=False),
    )


def _task_number(*, primary_key: bool = True) -> Column[int]:
    task = ForeignKey("tasks.number", ondelete="CASCADE")
    return Column("task_number", _NUMBER, task, primary_key=primary_key, nullable=False)
