"""What both databases promise."""

import contextlib
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import event, func, insert, select, text

from cache.errors import CacheError, Locked, Outage
from cache.index import schema
from cache.index.bulk import among, insert_rows
from cache.index.database import Database
from cache.index.facts import read_fact, write_fact
from cache.index.sqlite import SqliteDatabase
from farm.cache_access.connections import open_database
from farm.errors import FarmUnavailable
from farm.spec.locations import Locations
from tests.support import FARM


def opened(index):
    return contextlib.closing(open_database(Locations("", index)))


@pytest.fixture
def database(new_index):
    with opened(new_index()) as database:
        yield database


@pytest.mark.parametrize("by_migrations", [True, False])
def test_a_new_index_has_the_declared_schema(new_index, by_migrations, monkeypatch):
    if by_migrations:
        monkeypatch.setattr(Database, "_create", lambda _: False)
    with opened(new_index()) as database, database.reading() as connection:
        context = MigrationContext.configure(connection)
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == schema.REVISION


def test_several_processes_may_create_one_index_at_once(new_index):
    command = [FARM, "token", "list", "--db", new_index()]
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(3)]
    assert [process.wait() for process in processes] == [0] * 3


def test_an_index_from_a_later_release_is_refused_and_left_alone(new_index):
    with opened(index := new_index()) as database:
        with database.writing() as connection:
            connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
        with pytest.raises(FarmUnavailable, match="later kernel-farm"):
            opened(index)
        with database.reading() as connection:
            assert connection.scalar(text("SELECT version_num FROM alembic_version")) == "9999"


def test_writers_take_turns_and_readers_do_not_wait(new_index, monkeypatch):
    """Even where PostgreSQL's default would fix a writer's snapshot before its turn comes."""
    monkeypatch.setenv("PGOPTIONS", r"-c default_transaction_isolation=repeatable\ read")

    def count_up(_):
        with database.writing() as connection:
            seen = read_fact(connection, "count") or 0
            with database.reading() as other:
                assert (read_fact(other, "count") or 0) == seen
            time.sleep(0.002)
            write_fact(connection, "count", seen + 1)

    with opened(new_index()) as database, ThreadPoolExecutor(4) as threads:
        list(threads.map(count_up, range(40)))
        with database.reading() as connection:
            assert read_fact(connection, "count") == 40


def wait_until_in_line(database, count):
    while len(database._writers._line) < count:
        time.sleep(0.001)


def test_a_thread_that_writes_again_at_once_goes_behind_one_that_was_waiting(tmp_path):
    order = []

    def write(name):
        with database.writing():
            order.append(name)

    with opened(tmp_path / "index") as database, ThreadPoolExecutor(1) as threads:
        with database.writing():
            threads.submit(write, "waiting")
            wait_until_in_line(database, 2)
        write("again")
    assert order == ["waiting", "again"]


def test_threads_behind_a_stalled_process_give_up_together(tmp_path):
    def write(_):
        with pytest.raises(Locked), database.writing():
            pass

    def note(connection, cursor, statement, *_):
        wait_until_in_line(database, 8 - len(attempts) * 8)
        attempts.append(statement)

    with opened(tmp_path / "index") as stalled, ThreadPoolExecutor(8) as threads:
        database, attempts = SqliteDatabase(tmp_path / "index", patience=0.05), []
        event.listen(database._writer, "before_cursor_execute", note)
        with contextlib.closing(database):
            with stalled.writing():
                list(threads.map(write, range(8)))
            assert attempts == ["BEGIN IMMEDIATE"]
            with database.writing() as connection:
                write_fact(connection, "free again", True)


def test_a_transaction_that_fails_leaves_nothing(database):
    with pytest.raises(ZeroDivisionError), database.writing() as connection:
        write_fact(connection, "half", "done")
        raise ZeroDivisionError
    with database.reading() as connection:
        assert read_fact(connection, "half") is None


def test_any_text_and_any_number_of_rows_go_through(database):
    odd = "nul \0, quotes '\"\\, %s :name {} and é"
    rows = [{"source_key": f"{number:064x}", "failure": [odd], "created_at": 0.5} for number in range(70_000)]
    with database.writing() as connection:
        insert_rows(connection, schema.diagnostics, rows)
        chosen = among(schema.diagnostics.c.source_key, [row["source_key"] for row in rows[1:]])
        assert connection.scalar(select(func.count()).where(chosen)) == 69_999
        assert connection.scalar(select(schema.diagnostics.c.failure).limit(1)) == [odd]


def test_sqlite_answers_among_from_the_index(tmp_path):
    query = select(schema.blobs).where(among(schema.blobs.c.digest, ["a"]), schema.blobs.c.size > 0)
    with opened(tmp_path / "index") as database, database.reading() as connection:
        statement = query.compile(connection, compile_kwargs={"literal_binds": True})
        plan = connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {statement}").all()
    assert plan[0].detail.startswith("SEARCH blobs USING INDEX")


def test_the_schema_refuses_a_hit_without_a_key(database):
    shard = {"job": "j", "position": 0, "kernel": "k", "target": "t", "source": "s", "options": "", "state": "hit"}
    with pytest.raises(CacheError, match="keyed"), database.writing() as connection:
        connection.execute(insert(schema.shards).values(shard))


def test_a_file_that_is_no_database_is_named(tmp_path):
    (tmp_path / "index").write_text("a shopping list, and a long one" * 10)
    with pytest.raises(FarmUnavailable, match=r"index: file is not a database"):
        opened(tmp_path / "index")


def test_postgresql_is_used_again_when_it_comes_back(postgres):
    with opened(postgres.new_database()) as database:
        with database.writing() as connection:
            write_fact(connection, "kept", True)
        with postgres.stopped(), pytest.raises(Outage, match="Connection refused") as raised, database.reading():
            pass
        with database.reading() as connection:
            assert (read_fact(connection, "kept"), postgres.secret in str(raised.value)) == (True, False)
