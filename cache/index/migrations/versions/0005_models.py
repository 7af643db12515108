"""Lets a model be built in pieces, and a source have weights."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_TASK_COLUMNS = '"key", kind, source, target, options, parts, setbacks, leased_by, leased_for, available_at'


def _ascii(length: int) -> sa.String:
    return sa.String(length).with_variant(sa.String(length, collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column("canonical_forms", sa.Column("weights", sa.Text()))
    op.add_column("entry_details", sa.Column("kernels", sa.Text()))
    op.add_column("entry_details", sa.Column("pieces", sa.Text()))
    # SQLite cannot alter a constraint, so the rows wait in other tables while these two are made again.
    op.execute(f"CREATE TABLE earlier_tasks AS SELECT {_TASK_COLUMNS} FROM tasks")
    op.execute('CREATE TABLE earlier_needs AS SELECT "key", needed FROM task_needs')
    op.drop_table("task_needs")
    op.drop_table("tasks")
    _create_tasks()
    op.execute(f"INSERT INTO tasks (details, {_TASK_COLUMNS}) SELECT '{{}}', {_TASK_COLUMNS} FROM earlier_tasks")
    op.execute('INSERT INTO task_needs ("key", needed) SELECT "key", needed FROM earlier_needs')
    op.drop_table("earlier_needs")
    op.drop_table("earlier_tasks")


def _create_tasks() -> None:
    op.create_table(
        "tasks",
        sa.Column("key", _ascii(64), nullable=False),
        sa.Column("kind", sa.String(16), nullable=False),
        sa.Column("source", _ascii(64), nullable=False),
        sa.Column("target", sa.Text(), nullable=False),
        sa.Column("options", sa.Text(), nullable=False),
        sa.Column("parts", sa.Text(), nullable=False),
        sa.Column("setbacks", sa.Text(), nullable=False),
        sa.Column("details", sa.Text(), nullable=False),
        sa.Column("leased_by", _ascii(32)),
        sa.Column("leased_for", _ascii(32)),
        sa.Column("available_at", sa.Double(), nullable=False),
        sa.CheckConstraint("kind IN ('compile', 'link', 'assembly', 'host', 'kernel')", name=op.f("ck_tasks_kind")),
        sa.PrimaryKeyConstraint("key", name=op.f("pk_tasks")),
    )
    is_leased = sa.text("leased_by IS NOT NULL")
    op.create_index(
        op.f("ix_tasks_leased_by"), "tasks", ["leased_by"], sqlite_where=is_leased, postgresql_where=is_leased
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
