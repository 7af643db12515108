"""The tables of the index. Every change to them needs a migration in `migrations/versions`."""

from sqlalchemy import (
    JSON,
    BigInteger,
    CheckConstraint,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    UniqueConstraint,
)

REVISION = "0001"

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "ck": "ck_%(table_name)s_%(constraint_name)s",
    }
)
Digest = String(64)
# SQLite numbers rows by itself only for a column of exactly this type.
Serial = BigInteger().with_variant(Integer, "sqlite")

blobs = Table(
    "blobs",
    metadata,
    Column("digest", Digest, primary_key=True),
    Column("size", BigInteger, nullable=False),
    Column("created_at", Double, nullable=False),
)

entries = Table(
    "entries",
    metadata,
    Column("key", Digest, primary_key=True),
    Column("parts", JSON, nullable=False),
    Column("artifacts", JSON, nullable=False),
    Column("metadata", JSON, nullable=False),
    # The rest differs between builds of one key, so it is in no blob.
    Column("source", Digest),
    Column("worker", Text),
    Column("stage_seconds", JSON),
    Column("peak_memory", BigInteger),
    Column("created_at", Double, nullable=False),
    Column("last_used_at", Double, nullable=False),
)

entry_blobs = Table(
    "entry_blobs",
    metadata,
    Column("key", ForeignKey("entries.key", ondelete="CASCADE"), primary_key=True),
    Column("digest", ForeignKey("blobs.digest"), primary_key=True, index=True),
)

# From a key over a source's exact bytes to its canonical IR, so that a repeated request needs no parser.
canonical_forms = Table(
    "canonical_forms",
    metadata,
    Column("source_key", Digest, primary_key=True),
    Column("ir", Digest, nullable=False),
    Column("created_at", Double, nullable=False),
)

# These hold line numbers, so they too are keyed by the exact bytes.
diagnostics = Table(
    "diagnostics",
    metadata,
    Column("source_key", Digest, primary_key=True),
    Column("failure", JSON, nullable=False),
    Column("created_at", Double, nullable=False),
)

jobs = Table(
    "jobs",
    metadata,
    Column("id", String(32), primary_key=True),
    # Whose coordinator serves it: the servers', or one embedded command's.
    Column("scope", String(32), nullable=False, index=True),
    Column("created_at", Double, nullable=False),
)

shards = Table(
    "shards",
    metadata,
    Column("job", ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("kernel", Text, nullable=False),
    Column("target", String(32), nullable=False),
    Column("source", Digest, nullable=False),
    Column("options", Text, nullable=False),
    # A `new` shard has no key yet. A `queued` one waits on the task of its key.
    Column("state", String(16), nullable=False),
    Column("key", Digest),
    Column("failure", JSON(none_as_null=True)),
    CheckConstraint("state IN ('new', 'queued', 'hit', 'compiled', 'failed', 'cancelled')", name="state"),
    CheckConstraint("state NOT IN ('queued', 'hit', 'compiled') OR key IS NOT NULL", name="keyed"),
    Index(None, "state", "job"),
    Index(None, "key", "state"),
)

# Only unfinished work has a row here, and one row however many shards wait on it.
tasks = Table(
    "tasks",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("key", Digest, nullable=False),
    Column("kind", String(16), nullable=False),
    Column("source", Digest, nullable=False, index=True),
    Column("target", Text, nullable=False),
    Column("options", Text, nullable=False),
    Column("parts", JSON, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("leased_by", String(32), index=True),
    # When the lease ends. Until then nobody else may claim the task.
    Column("available_at", Double, nullable=False),
    UniqueConstraint("key"),
    CheckConstraint("kind IN ('compile', 'link')", name="kind"),
)

# A task is ready when it has no row here. Finishing the task that it needs deletes the row.
task_needs = Table(
    "task_needs",
    metadata,
    Column("key", ForeignKey("tasks.key", ondelete="CASCADE"), primary_key=True),
    Column("needed", ForeignKey("tasks.key", ondelete="CASCADE"), primary_key=True, index=True),
)
