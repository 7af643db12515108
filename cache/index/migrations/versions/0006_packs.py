"""Lets a blob or an entry's record be a member of a pack."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    pack_id = sa.String(32).with_variant(sa.String(32, collation="C"), "postgresql")
    op.create_table(
        "packs",
        sa.Column("id", pack_id, nullable=False),
        sa.Column("members", sa.Integer(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("length", sa.BigInteger(), nullable=False),
        sa.Column("is_stale", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_packs")),
    )
    is_packed = sa.text("pack IS NOT NULL")
    for table in ("blobs", "entries"):
        op.add_column(table, sa.Column("pack", pack_id))
        op.add_column(table, sa.Column("pack_offset", sa.Integer()))
        op.create_index(op.f(f"ix_{table}_pack"), table, ["pack"], sqlite_where=is_packed, postgresql_where=is_packed)
