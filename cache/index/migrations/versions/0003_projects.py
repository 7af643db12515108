"""Gives jobs and last builds a project. Those that were there belong to none."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_KEPT = 'kernel, target, "key", parts, source, options, built_at'


def _ascii(length: int) -> sa.String:
    return sa.String(length).with_variant(sa.String(length, collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column("jobs", sa.Column("project", sa.Text(), nullable=False, server_default=""))
    # SQLite cannot alter a primary key, so the rows wait in another table while this one is made again.
    op.execute(f"CREATE TABLE earlier_builds AS SELECT {_KEPT} FROM last_builds")
    op.drop_table("last_builds")
    op.create_table(
        "last_builds",
        sa.Column("kernel", sa.Text(), nullable=False),
        sa.Column("target", sa.String(32), nullable=False),
        sa.Column("project", sa.Text(), nullable=False),
        sa.Column("key", _ascii(64), nullable=False),
        sa.Column("parts", sa.Text(), nullable=False),
        sa.Column("source", _ascii(64)),
        sa.Column("options", sa.Text(), nullable=False),
        sa.Column("built_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("kernel", "target", "project", name=op.f("pk_last_builds")),
    )
    op.execute(f"INSERT INTO last_builds (project, {_KEPT}) SELECT '', {_KEPT} FROM earlier_builds")
    op.drop_table("earlier_builds")
