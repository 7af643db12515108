"""Links a retry to its job, orders jobs by their end, and keeps every name that an entry was built under."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def _ascii(length: int) -> sa.String:
    return sa.String(length).with_variant(sa.String(length, collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column("jobs", sa.Column("retry_of", _ascii(32)))
    for column in ("retry_of", "finished_at"):
        is_set = sa.text(f"{column} IS NOT NULL")
        op.create_index(op.f(f"ix_jobs_{column}"), "jobs", [column], sqlite_where=is_set, postgresql_where=is_set)
    op.create_table(
        "entry_names",
        sa.Column("key", _ascii(64), nullable=False),
        sa.Column("kernel", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["key"], ["entries.key"], name=op.f("fk_entry_names_key"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("key", "kernel", name=op.f("pk_entry_names")),
    )
    op.execute("""
        INSERT INTO entry_names ("key", kernel)
        SELECT "key", kernel FROM shards WHERE state IN ('hit', 'compiled') AND "key" IN (SELECT "key" FROM entries)
        UNION SELECT "key", kernel FROM last_builds WHERE "key" IN (SELECT "key" FROM entries)
    """)
