"""Fills caches and looks into them, with no compiler."""

import os
import time
from typing import NamedTuple

import pytest

from cache.index.bulk import update_rows
from cache.index.schema import shards
from cache.indexing import Provenance, WrittenEntry
from cache.keys import digest_of
from cache.records import Entry
from cache.stores.packs import pack_name, read_table, write_objects
from cache.stores.store import BLOBS, ENTRIES, HEX_DIGITS, PACKS, blob_name, digest_in, entry_name
from farm.coordination.job_counts import JobCounts
from farm.coordination.job_status import job_status
from farm.coordination.jobs import Jobs, Submission
from farm.coordination.observer import Observer
from farm.coordination.queueing.queue import TaskQueue
from farm.coordination.queueing.tasks import Task
from farm.spec.shards import ShardSpec
from workers.spec.options import Options

IMAGE, HOST = b"an image", b"host code"
# This runs a test on each store and each database once. test_entries.py tries all four pairs.
on_usual_pairs = pytest.mark.parametrize(
    ("store_url", "new_index"), [("folder", "sqlite"), ("s3", "postgresql")], indirect=True
)


class Clock:
    """A clock that runs in real time, as the stores' timestamps do, and that a test can move ahead."""

    def __init__(self):
        self.ahead = 0

    def __call__(self):
        return time.time() + self.ahead


class Written(NamedTuple):
    written: WrittenEntry
    places: dict

    @property
    def entry(self):
        return self.written.entry


def write(cache, image=IMAGE, host=HOST, toolchain="0" * 64, packs=True, **provenance):
    """Write an entry to the store as a worker does, or as one did before `packs`. Its key is derived from `image`."""
    since = cache.clock()
    entry = Entry.of(
        {"ir": image[:40].decode(), "toolchain": toolchain}, {"cubin": image, "host": host}, {"registers": 8}
    )
    blobs = {blob_name(entry.artifacts["cubin"]): image, blob_name(entry.artifacts["host"]): host}
    records = {entry_name(entry.key): entry.record()}
    places = write_objects(cache.store, blobs, records) if packs else cache.store.put(blobs | records) or {}
    return Written(WrittenEntry(entry, len(entry.record()), since, Provenance(**provenance)), places)


def index(cache, *written):
    with cache.database.writing() as connection:
        return cache.index(connection, [each.written for each in written], [each.places for each in written])


def publish(cache, *arguments, **options):
    (key,) = index(cache, write(cache, *arguments, **options))
    return key


def image(number):
    return b"%05d" % number * 200


def add_together(cache, count, first=0):
    """Add entries in one pack, and return their keys."""
    images = [image(number) for number in range(first, first + count)]
    given = [Entry.of({"ir": digest_of(each)}, {"cubin": each}, {}) for each in images]
    cache.add_entries(given, {digest_of(each): each for each in images})
    return [entry.key for entry in given]


def hits(cache, *keys):
    """Return the keys that are in the cache, after checking that a build and a lookup agree on them."""
    with cache.database.writing() as connection:
        found = cache.hits(connection, keys)
    assert found == cache.find(keys).keys()
    return found


def listed(cache, *folders):
    return [each for folder in folders for digit in HEX_DIGITS for each in cache.store.list(folder, digit)]


def stored(cache):
    """The names of all blobs and records in the store, those in packs included, whether live or dead."""
    tables = [read_table(cache.store, digest_in(each.name), each.size) for each in listed(cache, PACKS)]
    return {each.name for each in listed(cache, BLOBS, ENTRIES)}.union(*tables)


def harm(cache, name, left):
    """Leave only these bytes of an object, or with None, lose it. The rest of a pack goes with a member's end."""
    if place := cache.locate([name]).get(name):
        name = pack_name(place.pack)
        pack = cache.store.get(name)
        left = left and pack[: place.offset] + left + (pack[place.end :] if len(left) == place.size else b"")
    cache.store.put({name: left}) if left else cache.store.delete([name])


class Line:
    """One coordinator's jobs and queue."""

    def __init__(self, cache, scope="ours", max_queued=1000):
        self.cache = cache
        self.job_counts = JobCounts(cache.clock, Observer())
        self.jobs = Jobs(cache, self.job_counts, scope, max_queued)
        self.queue = TaskQueue(scope, cache.clock, self.job_counts)

    def do(self, method, *arguments, **options):
        with self.cache.database.writing() as connection:
            return method(connection, *arguments, **options)

    def submit(self, *tasks, needs=(), **request):
        """Create a job that is already planned, with a shard waiting on each task."""
        specs = [ShardSpec(f"k{number}", "sm_80", each.source, Options()) for number, each in enumerate(tasks)]
        job = self.jobs.create(Submission(specs, **request))
        keyed = [
            {"job": job, "position": at, "turn": at, "state": "queued", "key": each.key}
            for at, each in enumerate(tasks)
        ]
        self.do(update_rows, shards, keyed)
        self.do(self.job_counts.move, "new", [(job, "queued")] * len(tasks))
        self.do(self.queue.add, tasks, needs)
        return job

    def claim(self, count=100):
        return self.do(self.queue.claim, count)

    def status(self, job):
        return job_status(self.cache.database, job, limit=1000)


def task(key, source=None, target="sm_80"):
    return Task(key, source or f"source of {key}", target, "{}", {})


def keys(tasks):
    return [each.key for each in tasks]


def rot(path):
    """Flip a bit of a file as a failing disk would, which leaves the time of its last write alone."""
    status = path.stat()
    with path.open("r+b") as file:
        first = file.read(1)[0]
        os.pwrite(file.fileno(), bytes([first ^ 1]), 0)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
