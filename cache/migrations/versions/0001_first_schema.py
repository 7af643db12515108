"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "blobs",
        sa.Column("digest", sa.String(length=64), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name=op.f("pk_blobs")),
    )
    op.create_table(
        "canonical_forms",
        sa.Column("source_key", sa.String(length=64), nullable=False),
        sa.Column("ir", sa.String(length=64), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("source_key", name=op.f("pk_canonical_forms")),
    )
    op.create_table(
        "diagnostics",
        sa.Column("source_key", sa.String(length=64), nullable=False),
        sa.Column("failure", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("source_key", name=op.f("pk_diagnostics")),
    )
    op.create_table(
        "entries",
        sa.Column("key", sa.String(length=64), nullable=False),
        sa.Column("parts", sa.JSON(), nullable=False),
        sa.Column("artifacts", sa.JSON(), nullable=False),
        sa.Column("metadata", sa.JSON(), nullable=False),
        sa.Column("source", sa.String(length=64), nullable=True),
        sa.Column("worker", sa.Text(), nullable=True),
        sa.Column("stage_seconds", sa.JSON(), nullable=True),
        sa.Column("peak_memory", sa.BigInteger(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("last_used_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("key", name=op.f("pk_entries")),
    )
    op.create_table(
        "jobs",
        sa.Column("id", sa.String(length=32), nullable=False),
        sa.Column("scope", sa.String(length=32), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_jobs")),
    )
    op.create_index(op.f("ix_jobs_scope"), "jobs", ["scope"], unique=False)
    op.create_table(
        "tasks",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("key", sa.String(length=64), nullable=False),
        sa.Column("kind", sa.String(length=16), nullable=False),
        sa.Column("source", sa.String(length=64), nullable=False),
        sa.Column("target", sa.Text(), nullable=False),
        sa.Column("options", sa.Text(), nullable=False),
        sa.Column("parts", sa.JSON(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("leased_by", sa.String(length=32), nullable=True),
        sa.Column("available_at", sa.Double(), nullable=False),
        sa.CheckConstraint("kind IN ('compile', 'link')", name=op.f("ck_tasks_kind")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_tasks")),
        sa.UniqueConstraint("key", name=op.f("uq_tasks_key")),
    )
    op.create_index(op.f("ix_tasks_leased_by"), "tasks", ["leased_by"], unique=False)
    op.create_index(op.f("ix_tasks_source"), "tasks", ["source"], unique=False)
    op.create_table(
        "entry_blobs",
        sa.Column("key", sa.String(length=64), nullable=False),
        sa.Column("digest", sa.String(length=64), nullable=False),
        sa.ForeignKeyConstraint(["digest"], ["blobs.digest"], name=op.f("fk_entry_blobs_digest")),
        sa.ForeignKeyConstraint(["key"], ["entries.key"], name=op.f("fk_entry_blobs_key"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("key", "digest", name=op.f("pk_entry_blobs")),
    )
    op.create_index(op.f("ix_entry_blobs_digest"), "entry_blobs", ["digest"], unique=False)
    op.create_table(
        "shards",
        sa.Column("job", sa.String(length=32), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("kernel", sa.Text(), nullable=False),
        sa.Column("target", sa.String(length=32), nullable=False),
        sa.Column("source", sa.String(length=64), nullable=False),
        sa.Column("options", sa.Text(), nullable=False),
        sa.Column("state", sa.String(length=16), nullable=False),
        sa.Column("key", sa.String(length=64), nullable=True),
        sa.Column("failure", sa.JSON(none_as_null=True), nullable=True),
        sa.CheckConstraint(
            "state IN ('new', 'queued', 'hit', 'compiled', 'failed', 'cancelled')", name=op.f("ck_shards_state")
        ),
        sa.CheckConstraint(
            "state NOT IN ('queued', 'hit', 'compiled') OR key IS NOT NULL", name=op.f("ck_shards_keyed")
        ),
        sa.ForeignKeyConstraint(["job"], ["jobs.id"], name=op.f("fk_shards_job"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("job", "position", name=op.f("pk_shards")),
    )
    op.create_index(op.f("ix_shards_key_state"), "shards", ["key", "state"], unique=False)
    op.create_index(op.f("ix_shards_state_job"), "shards", ["state", "job"], unique=False)
    op.create_table(
        "task_needs",
        sa.Column("key", sa.String(length=64), nullable=False),
        sa.Column("needed", sa.String(length=64), nullable=False),
        sa.ForeignKeyConstraint(["key"], ["tasks.key"], name=op.f("fk_task_needs_key"), ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["needed"], ["tasks.key"], name=op.f("fk_task_needs_needed"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("key", "needed", name=op.f("pk_task_needs")),
    )
    op.create_index(op.f("ix_task_needs_needed"), "task_needs", ["needed"], unique=False)
