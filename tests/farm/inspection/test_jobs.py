"""Jobs as the dashboard reads them, in both databases."""

import random

import pytest

from cache.index.bulk import insert_rows
from cache.index.schema import runs
from cache.maintenance.garbage_collection import Policy, collect
from farm.coordination.jobs import Submission
from farm.errors import UsageError
from farm.inspection import grid, jobs
from farm.inspection.failures import recent_failures
from farm.inspection.grid import read_grid
from farm.inspection.jobs import running_and_finished, unbuilt_shards
from farm.inspection.timeline import read_timeline
from farm.spec.shards import ShardSpec
from tests.support.caches import Line, task
from workers.spec.messages import Failure
from workers.spec.options import Options

TARGETS = ["sm_80", "sm_90", "gfx90a", "gfx942", "sim"]
WRONG = Failure(kind="diagnostic", stage="parse", message="wrong")


@pytest.fixture
def line(tmp_path, new_index, open_at):
    return Line(open_at(tmp_path / "store", new_index()))


def cells(page):
    return [
        (kernel, target, cell)
        for block in page.blocks
        for kernel, row in block.rows
        for target, cell in zip(block.targets, row, strict=True)
        if cell
    ]


@pytest.mark.parametrize("sought", ["", "K1", "%", "_"])
def test_pages_hold_each_matching_shard_once_and_part_no_kernel(line, monkeypatch, sought):
    monkeypatch.setattr(grid, "PAGE_SHARDS", 11)
    chance = random.Random(1)
    names = [f"k{number}{chance.choice(['', '%', '_'])}" for number in range(60)]
    specs = [
        ShardSpec(name, each, "s", Options()) for name in names for each in chance.sample(TARGETS, chance.randint(1, 5))
    ]
    job = line.status(line.jobs.create(Submission(specs)))
    last = read_grid(line.cache.database, job, 10**9, None, sought)
    pages = [cells(read_grid(line.cache.database, job, 1 + each, None, sought)) for each in range(last.number)]
    wanted = [(each.kernel, each.target, at) for at, each in enumerate(specs) if sought.lower() in each.kernel]
    assert sorted((kernel, target, cell.position) for page in pages for kernel, target, cell in page) == sorted(wanted)
    assert sum(len({kernel for kernel, _, _ in page}) for page in pages) == len({kernel for kernel, _, _ in wanted})
    assert (last.matches, last.number > 1) == (len(wanted), True)


def test_cells_follow_their_shards(line):
    def states(shown=None):
        return [cell.state for _, _, cell in cells(read_grid(line.cache.database, line.status(job), 1, shown, ""))]

    job = line.submit(*map(task, "abcde"))
    done, broken, _, _ = line.claim(4)
    line.do(line.queue.succeed, [done])
    line.do(line.queue.fail, [(broken, WRONG)], this_source_only=False)
    assert states() == ["compiled", "failed", "running", "running", "queued"]
    assert (states("failed"), states("queued"), states("hit")) == (["failed"], states()[2:], [])


def test_a_job_that_ends_while_jobs_are_read_is_not_also_running(line, monkeypatch):
    ending = line.submit(task("a"))
    claimed = line.claim(1)
    waiting = line.submit(task("b"))
    read_unfinished = jobs.unfinished_jobs

    def read_then_end(database):
        found = read_unfinished(database)
        line.do(line.queue.succeed, claimed)
        return found

    monkeypatch.setattr(jobs, "unfinished_jobs", read_then_end)
    running, finished = running_and_finished(line.cache.database, 5)
    assert ([job.id for job in running], [job.id for job in finished]) == ([waiting], [ending])


def test_a_kernel_that_keeps_failing_is_one_recent_failure(line):
    for key in "ab":
        job = line.submit(task(key))
        line.do(line.queue.fail, [(line.claim()[0], WRONG)], this_source_only=False)
    assert [(failed.job, failed.kernel) for failed, _ in recent_failures(line.cache.database, 5)] == [(job, "k0")]


@pytest.mark.parametrize(("count", "stretches"), [(10, 10), (1000, 3)])
def test_a_timeline_joins_many_runs_but_keeps_pauses_and_failures(line, count, stretches):
    job = line.status(line.submit(task("a")))
    origin, length = job.created_at.timestamp(), 80 / count
    rows = [
        {"job": job.id, "position": 0, "worker": "host:1", "shards": 2, "has_failed": number == count - 1}
        | {"started_at": origin + number * length + 20 * (number >= count / 2), "seconds": length}
        for number in range(count)
    ]
    line.do(insert_rows, runs, rows)
    line.cache.database.clock = lambda: origin + 100
    timeline = read_timeline(line.cache.database, job)
    (lane,) = timeline.lanes
    assert (len(lane.stretches), lane.shards, lane.busy_seconds) == (stretches, 2 * count, pytest.approx(80))
    assert (lane.stretches[-1].has_failed, lane.stretches[-1].end) == (True, pytest.approx(100))
    assert timeline.slowest[0].kernel == "k0"


def test_a_failed_jobs_source_is_kept_for_a_retry_until_its_room_is_needed(line):
    failing, passing = line.cache.add_blobs([b"a source that fails", b"one that does not"])
    job, _ = line.submit(task("a", failing)), line.submit(task("b", passing))
    claimed = {each.key: each for each in line.claim()}
    line.do(line.queue.fail, [(claimed["a"], WRONG)], this_source_only=False)
    line.do(line.queue.succeed, [claimed["b"]])
    line.cache.clock.ahead = 86400
    collect(line.cache, Policy(max_size=10**9, grace=60, keep_jobs=7 * 86400))
    assert line.cache.blob_sizes([failing, passing]).keys() == {failing}
    assert unbuilt_shards(line.cache, job, "failed") == [ShardSpec("k0", "sm_80", failing, Options())]
    assert collect(line.cache, Policy(max_size=1, grace=60, keep_jobs=7 * 86400)).size == 0
    with pytest.raises(UsageError, match="'k0' is no longer in the cache"):
        unbuilt_shards(line.cache, job, "failed")
