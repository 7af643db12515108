"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _ascii(length: int) -> sa.String:
    return sa.String(length).with_variant(sa.String(length, collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "blobs",
        sa.Column("digest", _ascii(64), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("last_used_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name=op.f("pk_blobs")),
    )
    op.create_table(
        "canonical_forms",
        sa.Column("source_key", _ascii(64), nullable=False),
        sa.Column("ir", _ascii(64), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("source_key", name=op.f("pk_canonical_forms")),
    )
    op.create_table(
        "diagnostics",
        sa.Column("source_key", _ascii(64), nullable=False),
        sa.Column("failure", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("source_key", name=op.f("pk_diagnostics")),
    )
    op.create_table(
        "entries",
        sa.Column("key", _ascii(64), nullable=False),
        sa.Column("namespace", _ascii(32), nullable=False),
        sa.Column("artifacts", sa.Text(), nullable=False),
        sa.Column("sizes", sa.Text(), nullable=False),
        sa.Column("record_size", sa.Integer(), nullable=False),
        sa.Column("last_used_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("key", name=op.f("pk_entries")),
    )
    op.create_table(
        "facts",
        sa.Column("name", _ascii(32), nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_facts")),
    )
    op.create_table(
        "last_builds",
        sa.Column("kernel", sa.Text(), nullable=False),
        sa.Column("target", sa.String(length=32), nullable=False),
        sa.Column("key", _ascii(64), nullable=False),
        sa.Column("parts", sa.Text(), nullable=False),
        sa.Column("source", _ascii(64), nullable=True),
        sa.Column("options", sa.Text(), nullable=False),
        sa.Column("built_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("kernel", "target", name=op.f("pk_last_builds")),
    )
    op.create_table(
        "toolchains",
        sa.Column("digest", _ascii(64), nullable=False),
        sa.Column("tools", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name=op.f("pk_toolchains")),
    )
    op.create_table(
        "uses",
        sa.Column("id", _ascii(32), nullable=False),
        sa.Column("used_at", sa.Double(), nullable=False),
        sa.Column("keys", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_uses")),
    )
    op.create_table(
        "jobs",
        sa.Column("id", _ascii(32), nullable=False),
        sa.Column("scope", _ascii(32), nullable=False),
        sa.Column("is_embedded", sa.Boolean(), nullable=False),
        sa.Column("submitter", sa.Text(), nullable=False),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("idempotency_key", sa.Text(), nullable=True),
        sa.Column("request_digest", _ascii(64), nullable=True),
        sa.Column("shards", sa.Integer(), nullable=False),
        sa.Column("new", sa.Integer(), nullable=False),
        sa.Column("hit", sa.Integer(), nullable=False),
        sa.Column("compiled", sa.Integer(), nullable=False),
        sa.Column("failed", sa.Integer(), nullable=False),
        sa.Column("cancelled", sa.Integer(), nullable=False),
        sa.Column("delay", sa.Text(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("served_at", sa.Double(), nullable=False),
        sa.Column("finished_at", sa.Double(), nullable=True),
        sa.CheckConstraint(
            "(finished_at IS NOT NULL) = (hit + compiled + failed + cancelled = shards)", name=op.f("ck_jobs_finished")
        ),
        sa.CheckConstraint("new + hit + compiled + failed + cancelled <= shards", name=op.f("ck_jobs_counts")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_jobs")),
        sa.UniqueConstraint("submitter", "idempotency_key", name=op.f("uq_jobs_submitter_idempotency_key")),
    )
    op.create_index(op.f("ix_jobs_created_at_id"), "jobs", ["created_at", "id"])
    op.create_index(
        op.f("ix_jobs_scope"),
        "jobs",
        ["scope"],
        sqlite_where=sa.text("finished_at IS NULL"),
        postgresql_where=sa.text("finished_at IS NULL"),
    )
    op.create_table(
        "removals",
        sa.Column("name", _ascii(128), nullable=False),
        sa.Column("until", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_removals")),
    )
    op.create_table(
        "servers",
        sa.Column("id", _ascii(32), nullable=False),
        sa.Column("scope", _ascii(32), nullable=False),
        sa.Column("workers", sa.Text(), nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_servers")),
    )
    op.create_table(
        "tasks",
        sa.Column("key", _ascii(64), nullable=False),
        sa.Column("kind", sa.String(16), nullable=False),
        sa.Column("source", _ascii(64), nullable=False),
        sa.Column("target", sa.Text(), nullable=False),
        sa.Column("options", sa.Text(), nullable=False),
        sa.Column("parts", sa.Text(), nullable=False),
        sa.Column("setbacks", sa.Text(), nullable=False),
        sa.Column("leased_by", _ascii(32), nullable=True),
        sa.Column("leased_for", _ascii(32), nullable=True),
        sa.Column("available_at", sa.Double(), nullable=False),
        sa.CheckConstraint("kind IN ('compile', 'link')", name=op.f("ck_tasks_kind")),
        sa.PrimaryKeyConstraint("key", name=op.f("pk_tasks")),
    )
    op.create_index(
        op.f("ix_tasks_leased_by"),
        "tasks",
        ["leased_by"],
        sqlite_where=sa.text("leased_by IS NOT NULL"),
        postgresql_where=sa.text("leased_by IS NOT NULL"),
    )
    op.create_table(
        "tokens",
        sa.Column("digest", _ascii(64), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("scopes", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("revoked_at", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("digest", name=op.f("pk_tokens")),
    )
    op.create_index(
        op.f("ix_tokens_name"),
        "tokens",
        ["name"],
        unique=True,
        sqlite_where=sa.text("revoked_at IS NULL"),
        postgresql_where=sa.text("revoked_at IS NULL"),
    )
    op.create_table(
        "entry_blobs",
        sa.Column("key", _ascii(64), nullable=False),
        sa.Column("digest", _ascii(64), nullable=False),
        sa.ForeignKeyConstraint(["digest"], ["blobs.digest"], name=op.f("fk_entry_blobs_digest")),
        sa.ForeignKeyConstraint(["key"], ["entries.key"], name=op.f("fk_entry_blobs_key"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("key", "digest", name=op.f("pk_entry_blobs")),
    )
    op.create_index(op.f("ix_entry_blobs_digest"), "entry_blobs", ["digest"])
    op.create_table(
        "entry_details",
        sa.Column("key", _ascii(64), nullable=False),
        sa.Column("parts", sa.Text(), nullable=False),
        sa.Column("metadata", sa.Text(), nullable=False),
        sa.Column("toolchain", _ascii(64), nullable=True),
        sa.Column("source", _ascii(64), nullable=True),
        sa.Column("worker", sa.Text(), nullable=True),
        sa.Column("stage_seconds", sa.Text(), nullable=True),
        sa.Column("peak_memory", sa.BigInteger(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["key"], ["entries.key"], name=op.f("fk_entry_details_key"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("key", name=op.f("pk_entry_details")),
    )
    op.create_index(op.f("ix_entry_details_source"), "entry_details", ["source"])
    op.create_table(
        "job_sources",
        sa.Column("job", _ascii(32), nullable=False),
        sa.Column("digest", _ascii(64), nullable=False),
        sa.ForeignKeyConstraint(["job"], ["jobs.id"], name=op.f("fk_job_sources_job"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("job", "digest", name=op.f("pk_job_sources")),
    )
    op.create_index(op.f("ix_job_sources_digest"), "job_sources", ["digest"])
    op.create_table(
        "shards",
        sa.Column("job", _ascii(32), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("kernel", sa.Text(), nullable=False),
        sa.Column("target", sa.String(32), nullable=False),
        sa.Column("source", _ascii(64), nullable=False),
        sa.Column("options", sa.Text(), nullable=False),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("turn", sa.Integer(), nullable=True),
        sa.Column("key", _ascii(64), nullable=True),
        sa.Column("failure", sa.Text(), nullable=True),
        sa.CheckConstraint("(state = 'queued') = (turn IS NOT NULL)", name=op.f("ck_shards_turn")),
        sa.CheckConstraint(
            "state IN ('new', 'queued', 'hit', 'compiled', 'failed', 'cancelled')", name=op.f("ck_shards_state")
        ),
        sa.CheckConstraint(
            "state NOT IN ('queued', 'hit', 'compiled') OR key IS NOT NULL", name=op.f("ck_shards_keyed")
        ),
        sa.ForeignKeyConstraint(["job"], ["jobs.id"], name=op.f("fk_shards_job"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("job", "position", name=op.f("pk_shards")),
    )
    op.create_index(
        op.f("ix_shards_job_turn"),
        "shards",
        ["job", "turn"],
        sqlite_where=sa.text("turn IS NOT NULL"),
        postgresql_where=sa.text("turn IS NOT NULL"),
    )
    op.create_index(
        op.f("ix_shards_key_state"),
        "shards",
        ["key", "state"],
        sqlite_where=sa.text("key IS NOT NULL"),
        postgresql_where=sa.text("key IS NOT NULL"),
    )
    op.create_table(
        "task_needs",
        sa.Column("key", _ascii(64), nullable=False),
        sa.Column("needed", _ascii(64), nullable=False),
        sa.ForeignKeyConstraint(["key"], ["tasks.key"], name=op.f("fk_task_needs_key"), ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["needed"], ["tasks.key"], name=op.f("fk_task_needs_needed"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("key", "needed", name=op.f("pk_task_needs")),
    )
    op.create_index(op.f("ix_task_needs_needed"), "task_needs", ["needed"])
