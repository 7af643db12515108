import contextlib
import sqlite3
import subprocess
import sys

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import insert

from cache import schema
from cache.database import Database
from cache.errors import CacheError


def test_the_migrations_give_the_declared_schema(tmp_path):
    with Database(tmp_path / "100% odd?name.sqlite").reading() as connection:
        context = MigrationContext.configure(connection)
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == schema.REVISION
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"


def test_several_processes_may_create_one_index_at_once(tmp_path):
    opening = "from cache.database import Database; import pathlib, sys; Database(pathlib.Path(sys.argv[1]))"
    processes = [subprocess.Popen([sys.executable, "-c", opening, tmp_path / "index"]) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4


def test_an_index_from_a_later_release_is_refused_and_left_alone(tmp_path):
    Database(tmp_path / "index").close()
    with contextlib.closing(sqlite3.connect(tmp_path / "index", isolation_level=None)) as raw:
        raw.execute("UPDATE alembic_version SET version_num = '9999'")
        with pytest.raises(CacheError, match="later kernel-farm"):
            Database(tmp_path / "index")
        assert raw.execute("SELECT version_num FROM alembic_version").fetchall() == [("9999",)]


def test_a_file_that_is_no_database_is_named(tmp_path):
    (tmp_path / "index").write_text("a shopping list, and a long one" * 10)
    with pytest.raises(CacheError, match=r"index: file is not a database"):
        Database(tmp_path / "index")


def test_the_schema_refuses_a_hit_without_a_key(tmp_path):
    shard = {"job": "j", "position": 0, "kernel": "k", "target": "t", "source": "s", "options": "", "state": "hit"}
    with pytest.raises(CacheError, match="keyed"), Database(tmp_path / "index").writing() as connection:
        connection.execute(insert(schema.jobs).values(id="j", scope="s", created_at=0))
        connection.execute(insert(schema.shards).values(shard))
