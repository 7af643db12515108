"""What the dashboard reads: runs, misses, activity and sessions. Nothing that was there changes."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def _ascii(length: int) -> sa.String:
    return sa.String(length).with_variant(sa.String(length, collation="C"), "postgresql")


def _of_a_job(table: str) -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint(["job"], ["jobs.id"], name=op.f(f"fk_{table}_job"), ondelete="CASCADE")


def _index_where(condition: str, table: str, *columns: str) -> None:
    name, where = op.f(f"ix_{table}_{'_'.join(columns)}"), sa.text(condition)
    op.create_index(name, table, list(columns), sqlite_where=where, postgresql_where=where)


def upgrade() -> None:
    op.add_column("entry_details", sa.Column("seconds", sa.Double()))
    _index_where("failed > 0", "jobs", "created_at")
    _index_where("failure IS NOT NULL", "shards", "job", "position")
    op.create_table(
        "runs",
        sa.Column("job", _ascii(32), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("started_at", sa.Double(), nullable=False),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.Column("worker", sa.Text(), nullable=False),
        sa.Column("shards", sa.Integer(), nullable=False),
        sa.Column("has_failed", sa.Boolean(), nullable=False),
        _of_a_job("runs"),
        sa.PrimaryKeyConstraint("job", "position", "started_at", name=op.f("pk_runs")),
    )
    op.create_table(
        "misses",
        sa.Column("job", _ascii(32), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("new_parts", sa.Text(), nullable=False),
        sa.Column("key", _ascii(64), nullable=False),
        sa.Column("parts", sa.Text(), nullable=False),
        sa.Column("source", _ascii(64)),
        sa.Column("options", sa.Text(), nullable=False),
        sa.Column("built_at", sa.Double(), nullable=False),
        _of_a_job("misses"),
        sa.PrimaryKeyConstraint("job", "position", name=op.f("pk_misses")),
    )
    op.create_table(
        "activity",
        sa.Column("step", sa.Integer(), nullable=False),
        sa.Column("start", sa.BigInteger(), nullable=False),
        sa.Column("series", _ascii(32), nullable=False),
        sa.Column("value", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("step", "start", "series", name=op.f("pk_activity")),
    )
    op.create_table(
        "sessions",
        sa.Column("digest", _ascii(64), nullable=False),
        sa.Column("token", _ascii(64), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["token"], ["tokens.digest"], name=op.f("fk_sessions_token"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("digest", name=op.f("pk_sessions")),
    )
    op.add_column("jobs", sa.Column("kernels", sa.Integer(), nullable=False, server_default="1"))
    op.execute("UPDATE jobs SET kernels = (SELECT count(DISTINCT kernel) FROM shards WHERE shards.job = jobs.id)")
    # So that a shard from before now is not said to have missed for want of an earlier build.
    op.add_column("jobs", sa.Column("has_history", sa.Boolean(), nullable=False, server_default=sa.false()))
