"""What an earlier release stored opens whole."""

import pytest
from sqlalchemy import MetaData, select

import cache.index.database
from cache.index.schema import as_json
from farm.coordination.job_status import job_status
from farm.coordination.last_builds import last_builds_of
from farm.inspection.jobs import job_titles
from tests.support.caches import hits, write

JOB = "a" * 32


def contents(database):
    with database.reading() as connection:
        (found := MetaData()).reflect(connection)
        return {
            name: [dict(row) for row in connection.execute(select(table)).mappings()]
            for name, table in found.tables.items()
            if name != "alembic_version"
        }


@pytest.fixture(params=["0001", "0002"])
def revision(request):
    """Each revision that has been released."""
    return request.param


@pytest.fixture
def released(revision, tmp_path, new_index, open_at):
    """Make an index of that revision, with a half-done job. Return its place, its one entry's key and its rows."""
    place = tmp_path / "store", new_index()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache.index.database, "REVISION", revision)
        patch.setattr(cache.index.database.Database, "_create", lambda _: False)
        old = open_at(*place)
    entry = write(old).entry
    counts = {"shards": 3, "new": 2, "hit": 1, "compiled": 0, "failed": 0, "cancelled": 0}
    shard = {"job": JOB, "source": "s", "options": "{}", "state": "new", "key": None}
    rows = {
        "blobs": [{"digest": digest, "size": size, "last_used_at": 1} for digest, size in entry.sizes.items()],
        "entries": [
            {"key": entry.key, "namespace": "farm", "record_size": len(entry.record()), "last_used_at": 1}
            | {"artifacts": as_json(entry.artifacts), "sizes": as_json(entry.sizes)}
        ],
        "entry_details": [{"key": entry.key, "parts": as_json(entry.parts), "metadata": "{}", "created_at": 1}],
        "entry_blobs": [{"key": entry.key, "digest": digest} for digest in entry.sizes],
        "jobs": [
            {"id": JOB, "scope": "ours", "is_embedded": False, "submitter": "ci", "priority": 0, **counts}
            | {"created_at": 1, "served_at": 0}
        ],
        "shards": [
            {**shard, "position": 0, "kernel": "abs", "target": "sm_80", "state": "hit", "key": entry.key},
            {**shard, "position": 1, "kernel": "abs", "target": "sm_90"},
            {**shard, "position": 2, "kernel": "neg", "target": "sm_80"},
        ],
        "last_builds": [
            {"kernel": "abs", "target": "sm_80", "key": entry.key, "parts": "{}", "options": "{}", "built_at": 1}
        ],
        "tokens": [{"digest": "d", "name": "ci", "scopes": '["submit"]', "created_at": 1}],
        "tasks": [
            {"key": kind, "kind": kind, "source": "s", "target": "sm_80", "options": "{}", "parts": "{}"}
            | {"setbacks": '{"loss": 2}', "leased_by": "server", "leased_for": JOB, "available_at": 3}
            for kind in ("compile", "link")
        ],
        "task_needs": [{"key": "link", "needed": "compile"}],
    }
    if revision == "0002":
        rows["entry_details"][0]["seconds"] = 0.5
        rows["jobs"][0] |= {"kernels": 2, "has_history": True}
        run = {"started_at": 1, "seconds": 0.5, "worker": "host:1", "shards": 1, "has_failed": False}
        miss = {"new_parts": "{}", "key": entry.key, "parts": "{}", "source": "s", "options": "{}", "built_at": 1}
        rows["runs"], rows["misses"] = ([{"job": JOB, "position": 1, **each}] for each in (run, miss))
        rows["activity"] = [{"step": 60, "start": 0, "series": "hit", "value": 1}]
        rows["sessions"] = [{"digest": "s", "token": "d", "expires_at": 9}]
    with old.database.writing() as connection:
        (tables := MetaData()).reflect(connection)
        for name, own in rows.items():
            connection.execute(tables.tables[name].insert(), own)
    return place, entry.key, contents(old.database)


def test_an_index_of_a_released_revision_keeps_every_value_and_is_usable(revision, released, open_at):
    place, key, before = released
    new = open_at(*place)
    after = contents(new.database)
    assert "packs" in after.keys() - before.keys()
    for table, rows in before.items():
        assert len(after[table]) == len(rows)
        assert all(any(row.items() <= other.items() for other in after[table]) for row in rows), table
    assert hits(new, key) == {key}
    assert [each.state for each in job_status(new.database, JOB, limit=9).results] == ["hit", "queued", "queued"]
    assert job_titles(new.database, [JOB]) == {JOB: "abs and 1 more"}
    with new.database.reading() as connection:
        assert last_builds_of(connection, ["abs"], "any project")["abs"]["sm_80"].key == key
    assert after["jobs"][0]["has_history"] is (revision == "0002")
    assert after["entry_names"] == [{"key": key, "kernel": "abs"}]
