"""The tables of the index. Every change to them needs a migration in `migrations/versions`, and a new `REVISION`.

The cache's tables come first, then those of jobs and the queue, then the server's. A shard is one kernel for one target
within a job. A task is the work for one key, however many shards wait on it. Times are seconds since 1970.
"""

from typing import Any

import orjson
from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Connection,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
    event,
    false,
    text,
)

REVISION = "0006"

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "ck": "ck_%(table_name)s_%(constraint_name)s",
    }
)


def as_json(value: Any) -> str:
    return orjson.dumps(value).decode()


class Json(TypeDecorator[Any]):
    """JSON stored as text, because PostgreSQL's own JSON types refuse the NUL that a diagnostic may quote."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return None if value is None else as_json(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else orjson.loads(value)


def _ascii(length: int) -> String:
    """Make a string type that is compared by bytes, which is several times quicker than by a language's rules."""
    return String(length).with_variant(String(length, collation="C"), "postgresql")


def _index_where(condition: str, *columns: str, unique: bool = False) -> Index:
    """Make a partial index. Its condition is set late, as `postgresql_where` would import that dialect for everyone."""

    def restrict(index: Index, connection: Connection, **_: object) -> None:
        index.dialect_options[connection.dialect.name]["where"] = text(condition)

    event.listen(index := Index(None, *columns, unique=unique), "before_create", restrict)
    return index


Digest = _ascii(64)
Id = _ascii(32)

# Each row is a value that describes the whole index, such as its store's id or its last garbage collection.
facts = Table(
    "facts",
    metadata,
    Column("name", Id, primary_key=True),
    Column("value", Json, nullable=False),
)

blobs = Table(
    "blobs",
    metadata,
    Column("digest", Digest, primary_key=True),
    Column("size", BigInteger, nullable=False),
    # This is when it was last written or sent again. It matters only while nothing refers to the blob.
    Column("last_used_at", Double, nullable=False),
    # These are null if the blob is an object of its own.
    Column("pack", Id),
    Column("pack_offset", Integer),
    _index_where("pack IS NOT NULL", "pack"),
)

# This is the only table that a lookup must read, so it is kept narrow. The rest is in `entry_details`.
entries = Table(
    "entries",
    metadata,
    Column("key", Digest, primary_key=True),
    Column("namespace", Id, nullable=False),
    Column("artifacts", Json, nullable=False),
    Column("sizes", Json, nullable=False),
    Column("record_size", Integer, nullable=False),
    Column("last_used_at", Double, nullable=False),
    # These say where the entry's record is, and are null if that is an object of its own.
    Column("pack", Id),
    Column("pack_offset", Integer),
    _index_where("pack IS NOT NULL", "pack"),
)

# A pack has a row until it has been deleted from the store.
packs = Table(
    "packs",
    metadata,
    Column("id", Id, primary_key=True),
    # These count the members that it was written with, and their bytes. Those that no row points to any more are dead.
    Column("members", Integer, nullable=False),
    Column("size", BigInteger, nullable=False),
    # This is the size of the whole object, with its table.
    Column("length", BigInteger, nullable=False),
    # A stale pack holds a record that a rebuilt index must not find, so every collection rewrites it.
    Column("is_stale", Boolean, nullable=False, server_default=false()),
)

entry_details = Table(
    "entry_details",
    metadata,
    Column("key", ForeignKey("entries.key", ondelete="CASCADE"), primary_key=True),
    Column("parts", Json, nullable=False),
    Column("metadata", Json, nullable=False),
    Column("toolchain", Digest),
    # The remaining columns differ between builds of one key, so the entry's record in the store lacks them.
    Column("source", Digest, index=True),
    Column("worker", Text),
    Column("stage_seconds", Json),
    Column("peak_memory", BigInteger),
    Column("created_at", Double, nullable=False),
    # This is its share of the time that a worker spent on its source. `stage_seconds` counts a shared stage in full for
    # every target, so only this column can be summed.
    Column("seconds", Double),
    # A model has an item here for each of its kernels: whether it was a hit, what it cost, and where it came from.
    Column("kernels", Json),
    # This maps the key of each of a model's pieces to its worker. A purge needs that even after the piece is evicted.
    Column("pieces", Json),
)

# This table finds the entries that hold a blob, and its foreign key keeps such a blob from being deleted.
entry_blobs = Table(
    "entry_blobs",
    metadata,
    Column("key", ForeignKey("entries.key", ondelete="CASCADE"), primary_key=True),
    Column("digest", ForeignKey("blobs.digest"), primary_key=True, index=True),
)

# These are the kernels that an entry was built or hit for. Unlike `last_builds`, they cover links and earlier builds.
entry_names = Table(
    "entry_names",
    metadata,
    Column("key", ForeignKey("entries.key", ondelete="CASCADE"), primary_key=True),
    Column("kernel", Text, primary_key=True),
)

# A row holds the keys of a large lookup until their entries are marked as used, or those of a hold. See uses.py.
uses = Table(
    "uses",
    metadata,
    Column("id", Id, primary_key=True),
    Column("used_at", Double, nullable=False),
    Column("keys", Json, nullable=False),
)

# These are tombstones of deleted objects. What was written under such a name before `until` may be gone.
removals = Table(
    "removals",
    metadata,
    Column("name", _ascii(128), primary_key=True),
    Column("until", Double, nullable=False),
)

# A key over a source's exact bytes leads to the digest of its canonical IR and to its weights, if it has any. So a
# repeated request needs no parser.
canonical_forms = Table(
    "canonical_forms",
    metadata,
    Column("source_key", Digest, primary_key=True),
    Column("ir", Digest, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("weights", Json),
)

# The compiler's diagnostics hold line numbers, so they too are keyed by a source's exact bytes.
diagnostics = Table(
    "diagnostics",
    metadata,
    Column("source_key", Digest, primary_key=True),
    Column("failure", Json, nullable=False),
    Column("created_at", Double, nullable=False),
)

# A row says what a project's kernel was last built from, to explain its next miss. It outlives the entry.
last_builds = Table(
    "last_builds",
    metadata,
    Column("kernel", Text, primary_key=True),
    Column("target", String(32), primary_key=True),
    Column("project", Text, primary_key=True),
    Column("key", Digest, nullable=False),
    Column("parts", Json, nullable=False),
    Column("source", Digest),
    Column("options", Text, nullable=False),
    Column("built_at", Double, nullable=False),
)

# A row lists the tools behind a key's `toolchain` part, each with its version.
toolchains = Table(
    "toolchains",
    metadata,
    Column("digest", Digest, primary_key=True),
    Column("tools", Json, nullable=False),
)

jobs = Table(
    "jobs",
    metadata,
    Column("id", Id, primary_key=True),
    # The scope says which coordinators work on the job: all servers with one toolchain, or one embedded command.
    Column("scope", Id, nullable=False),
    Column("is_embedded", Boolean, nullable=False),
    Column("submitter", Text, nullable=False),
    Column("priority", Integer, nullable=False),
    Column("idempotency_key", Text),
    Column("request_digest", Digest),
    # These count its shards, in all and by state. Those that are left over are queued. The counts change with the
    # shards, so a status costs the same at any size.
    *(Column(count, Integer, nullable=False) for count in ("shards", "new", "hit", "compiled", "failed", "cancelled")),
    # This is the message of the setback that last held the job up. Any progress clears it.
    Column("delay", Json),
    Column("created_at", Double, nullable=False),
    # This is when it last had tasks sent to workers, or 0. The fair share breaks ties by it.
    Column("served_at", Double, nullable=False),
    Column("finished_at", Double),
    Column("kernels", Integer, nullable=False, server_default="1"),
    # This is true if its rows of `runs` and `misses` are recorded, which only a server does.
    Column("has_history", Boolean, nullable=False, server_default=false()),
    Column("project", Text, nullable=False, server_default=""),
    # This is the job whose shards it tries again. That one may have been pruned since.
    Column("retry_of", Id),
    CheckConstraint("new + hit + compiled + failed + cancelled <= shards", name="counts"),
    CheckConstraint("(finished_at IS NOT NULL) = (hit + compiled + failed + cancelled = shards)", name="finished"),
    UniqueConstraint("submitter", "idempotency_key"),
    Index(None, "created_at", "id"),
    _index_where("finished_at IS NULL", "scope"),
    _index_where("failed > 0", "created_at"),
    _index_where("finished_at IS NOT NULL", "finished_at"),
    _index_where("retry_of IS NOT NULL", "retry_of"),
)

# These are the sources and the weights that eviction must leave alone for a job.
job_sources = Table(
    "job_sources",
    metadata,
    Column("job", ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("digest", Digest, primary_key=True, index=True),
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
    # A `new` shard has no key yet. A `queued` one waits on the task of its key, and `turn` is its place in its job's
    # line.
    Column("state", String(16), nullable=False),
    Column("turn", Integer),
    Column("key", Digest),
    Column("failure", Json),
    CheckConstraint("state IN ('new', 'queued', 'hit', 'compiled', 'failed', 'cancelled')", name="state"),
    CheckConstraint("state NOT IN ('queued', 'hit', 'compiled') OR key IS NOT NULL", name="keyed"),
    CheckConstraint("(state = 'queued') = (turn IS NOT NULL)", name="turn"),
    _index_where("turn IS NOT NULL", "job", "turn"),
    _index_where("key IS NOT NULL", "key", "state"),
    _index_where("failure IS NOT NULL", "job", "position"),
)

# A run is a worker's time on one source. It is filed under the position of one of the shards that it was for.
runs = Table(
    "runs",
    metadata,
    Column("job", ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("started_at", Double, primary_key=True),
    Column("seconds", Double, nullable=False),
    Column("worker", Text, nullable=False),
    Column("shards", Integer, nullable=False),
    Column("has_failed", Boolean, nullable=False),
)

# A row holds the parts of a missed shard's key, and a copy of its kernel's row of `last_builds` at that time.
misses = Table(
    "misses",
    metadata,
    Column("job", ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("new_parts", Json, nullable=False),
    Column("key", Digest, nullable=False),
    Column("parts", Json, nullable=False),
    Column("source", Digest),
    Column("options", Text, nullable=False),
    Column("built_at", Double, nullable=False),
)

# Only unfinished work has a row here, and one row however many shards wait on it.
tasks = Table(
    "tasks",
    metadata,
    Column("key", Digest, primary_key=True),
    Column("kind", String(16), nullable=False),
    Column("source", Digest, nullable=False),
    Column("target", Text, nullable=False),
    Column("options", Text, nullable=False),
    Column("parts", Json, nullable=False),
    # This counts each kind of setback that it has met, such as a crash or an outage.
    Column("setbacks", Json, nullable=False),
    # `farm/coordination/queueing/tasks.py` says what each kind of task keeps here.
    Column("details", Json, nullable=False),
    Column("leased_by", Id),
    # This is the job whose share of the workers it uses. Its shards count as compiled, and other waiters as hits.
    Column("leased_for", Id),
    # Its lease or its back-off ends at this time. Until then nobody may claim it.
    Column("available_at", Double, nullable=False),
    CheckConstraint("kind IN ('compile', 'link', 'assembly', 'host', 'kernel')", name="kind"),
    _index_where("leased_by IS NOT NULL", "leased_by"),
)

# A task is ready when it has no row here. Finishing the task that it needs deletes the row.
task_needs = Table(
    "task_needs",
    metadata,
    Column("key", ForeignKey("tasks.key", ondelete="CASCADE"), primary_key=True),
    Column("needed", ForeignKey("tasks.key", ondelete="CASCADE"), primary_key=True, index=True),
)

# Each running server renews its row every second, with the list of its workers.
servers = Table(
    "servers",
    metadata,
    Column("id", Id, primary_key=True),
    Column("scope", Id, nullable=False),
    Column("workers", Json, nullable=False),
    Column("seen_at", Double, nullable=False),
)

# A revoked token keeps its row, so that revoking the last one does not open the farm to everybody.
tokens = Table(
    "tokens",
    metadata,
    Column("digest", Digest, primary_key=True),
    Column("name", Text, nullable=False),
    Column("scopes", Json, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("revoked_at", Double),
    _index_where("revoked_at IS NULL", "name", unique=True),
)

# A session is a browser's sign-in to the dashboard. The index holds only the digest of its secret.
sessions = Table(
    "sessions",
    metadata,
    Column("digest", Digest, primary_key=True),
    Column("token", ForeignKey("tokens.digest", ondelete="CASCADE"), nullable=False),
    Column("expires_at", Double, nullable=False),
)

# A row is what all servers counted in the `step` seconds from `start`. A quiet time has no rows.
activity = Table(
    "activity",
    metadata,
    Column("step", Integer, primary_key=True),
    Column("start", BigInteger, primary_key=True),
    Column("series", Id, primary_key=True),
    Column("value", Double, nullable=False),
)
