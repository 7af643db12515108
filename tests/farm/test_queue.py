import pytest
from sqlalchemy import update

from cache.database import Database
from cache.directory_store import DirectoryStore
from cache.entries import Cache
from cache.schema import shards
from farm.dispatcher import group_tasks
from farm.jobs import Jobs, ShardSpec
from farm.queue import LEASE_SECONDS, Task, TaskQueue
from workers.messages import Failure
from workers.options import Options


def task(key, source="source", target="sm_80"):
    return Task(key, source, target, "{}", {})


class World:
    """An index with a clock that the test moves."""

    def __init__(self, folder):
        self.now = 1000
        self.cache = Cache(DirectoryStore(folder), Database(folder / "index"), lambda: self.now)
        self.jobs = Jobs(self.cache)

    def queue(self, scope="ours"):
        return TaskQueue(scope, self.cache.clock)

    def do(self, method, *arguments, **options):
        with self.cache.database.writing() as connection:
            return method(connection, *arguments, **options)

    def submit(self, *tasks, scope="ours", needs=()):
        job = self.jobs.create([ShardSpec(each.key, "sm_80", each.source, Options()) for each in tasks], scope)
        keyed = update(shards).where(shards.c.job == job).values(state="queued", key=shards.c.kernel)
        self.do(lambda connection: connection.execute(keyed))
        self.do(self.queue(scope).add, tasks, needs)
        return job

    def claim(self, queue, count=100):
        return [each.key for each in self.do(queue.claim, count)]


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


def test_two_jobs_wait_on_one_task(world):
    jobs, queue = [world.submit(task("k")), world.submit(task("k"), scope="theirs")], world.queue()
    assert (world.claim(queue), world.claim(world.queue("theirs"))) == (["k"], [])
    world.do(queue.succeed, ["k"])
    assert [world.jobs.status(job).state for job in jobs] == ["succeeded"] * 2


def test_a_coordinator_leaves_other_scopes_work_alone(world):
    world.submit(task("k"), scope="theirs")
    assert world.claim(world.queue()) == []


def test_a_sources_tasks_are_claimed_together_oldest_first(world):
    world.submit(task("a1", "a"), task("b1", "b"), task("a2", "a"))
    assert world.claim(world.queue(), 1) == ["a1", "a2"]


def test_a_task_waits_for_those_it_needs(world):
    link = Task("link", "source", "sm_80,sm_90", "{}", {}, kind="link")
    world.submit(link, task("a"), task("b"), needs=[("link", "a"), ("link", "b")])
    queue = world.queue()
    assert world.claim(queue) == ["a", "b"]
    world.do(queue.succeed, ["a"])
    assert world.claim(queue) == []
    world.do(queue.succeed, ["b"])
    assert world.claim(queue) == ["link"]


def test_a_lease_lasts_while_it_is_renewed_and_a_late_failure_does_no_harm(world):
    job, first, second = world.submit(task("k")), world.queue(), world.queue()
    assert world.claim(first) == ["k"]
    world.now += LEASE_SECONDS - 1
    world.do(first.renew)
    world.now += LEASE_SECONDS - 1
    assert world.claim(second) == []
    world.now += 2
    assert world.claim(second) == ["k"]
    world.do(first.fail, task("k"), Failure(kind="crash", stage="", message="late"), this_source_only=False)
    assert world.jobs.status(job).state == "running"


def test_a_fault_of_the_farm_is_tried_three_times(world):
    job, queue, attempts = world.submit(task("k")), world.queue(), 0
    while claimed := world.do(queue.claim, 1):
        attempts += 1
        world.do(queue.retry, claimed[0], "a worker was lost")
    assert attempts == 3
    assert "a worker was lost, 3 times" in world.jobs.status(job, limit=1).results[0].error


def test_a_kernels_targets_are_split_only_to_fill_idle_workers():
    tasks = [task(name, target=name) for name in ("sm_80", "gfx90a", "sm_90", "gfx942")]
    assert [len(group) for group in group_tasks(tasks, idle_workers=1)] == [4]
    halves = [[each.target for each in group] for group in group_tasks(tasks, idle_workers=2)]
    assert halves == [["gfx90a", "gfx942"], ["sm_80", "sm_90"]]
