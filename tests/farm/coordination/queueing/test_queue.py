"""The queue, in each database."""

from collections import Counter

import pytest

from farm.coordination.batches import group_tasks
from farm.coordination.job_status import list_jobs
from farm.coordination.jobs import QueueFull, Submission
from farm.coordination.queueing.queue import LEASE_SECONDS
from farm.coordination.queueing.tasks import Task
from farm.errors import UsageError
from farm.serving.server_registry import GONE_SECONDS, ServerRegistry
from farm.spec.shards import ShardSpec
from tests.support.caches import Line, keys, task
from workers.spec.messages import Failure
from workers.spec.options import Options

FAULT = Failure(kind="fault", stage="", message="bad luck")


@pytest.fixture
def line(open_at, new_index, tmp_path):
    return Line(open_at(tmp_path, new_index()))


def many(prefix, count):
    return [task(f"{prefix}{number}") for number in range(count)]


def test_two_jobs_wait_on_one_task_and_one_of_them_compiled_it(line):
    theirs = Line(line.cache, "theirs")
    jobs, claimed = [line.submit(task("k")), theirs.submit(task("k"))], line.claim()
    assert (keys(claimed), theirs.claim()) == (["k"], [])
    line.do(line.queue.succeed, claimed)
    assert [(each.state, each.compiled, each.hits) for each in map(line.status, jobs)] == [
        ("succeeded", 1, 0),
        ("succeeded", 0, 1),
    ]


def test_a_coordinator_leaves_other_scopes_work_alone(line):
    Line(line.cache, "theirs").submit(task("k"))
    assert line.claim() == []


def test_a_kernels_tasks_are_claimed_together_in_order(line):
    line.submit(*(task(f"a{number}", "a") for number in range(6)), task("b"))
    assert keys(line.claim(1)) == ["a0", "a1", "a2", "a3", "a4", "a5"]


def test_a_task_waits_for_those_it_needs(line):
    link = Task("link", "source", "sm_80,sm_90", "{}", {}, kind="link")
    line.submit(link, task("a"), task("b"), needs=[("link", "a"), ("link", "b")])
    a, b = line.claim()
    line.do(line.queue.succeed, [a])
    assert line.claim() == []
    line.do(line.queue.succeed, [b])
    assert keys(line.claim()) == ["link"]


def test_a_killed_holders_lease_expires_and_its_late_word_does_no_harm(line):
    job, second, clock = line.submit(task("k")), Line(line.cache), line.cache.clock
    first_claim = line.claim()
    clock.ahead += LEASE_SECONDS - 2
    line.do(line.queue.renew, ["k"])
    clock.ahead += LEASE_SECONDS - 2
    assert second.claim() == []
    clock.ahead += 3
    second_claim = second.claim()
    assert keys(second_claim) == ["k"]
    line.do(line.queue.fail, [(first_claim[0], FAULT)], this_source_only=False)
    line.do(line.queue.set_back, first_claim, "crash", FAULT)
    assert (line.status(job).state, line.claim()) == ("running", [])
    second.do(second.queue.succeed, second_claim)
    line.do(line.queue.succeed, first_claim)
    assert (line.status(job).state, line.status(job).compiled) == ("succeeded", 1)


def test_a_lease_that_its_holder_does_not_know_of_is_not_renewed(line):
    line.submit(task("known"), task("forgotten"))
    line.claim()
    line.cache.clock.ahead += LEASE_SECONDS + 1
    line.do(line.queue.renew, ["known"])
    assert keys(line.claim()) == ["forgotten"]


def test_an_outage_is_waited_out_with_back_off_and_shown(line):
    job, waits = line.submit(task("k")), []
    claimed = line.claim()
    for _ in range(12):
        line.do(line.queue.set_back, claimed, "outage", FAULT)
        waits.append(0)
        while not (claimed := line.claim()):
            line.cache.clock.ahead += 4
            waits[-1] += 4
    assert (waits[0] <= 4, waits[-1], line.status(job).delay) == (True, 16, "bad luck")
    line.do(line.queue.succeed, claimed)
    assert (line.status(job).state, line.status(job).delay) == ("succeeded", None)


def test_a_task_is_given_up_after_three_crashes_whatever_else_befalls_it(line):
    job = line.submit(task("k"))
    for kind in ("crash", "loss", "outage", "loss", "crash", "loss", "crash"):
        assert line.status(job).state in ("queued", "running")
        line.cache.clock.ahead += 60
        line.do(line.queue.set_back, line.claim(), kind, FAULT)
    assert (line.status(job).state, "bad luck (3 times)" in line.status(job).results[0].error) == ("failed", True)


def test_a_diagnostic_fails_only_the_spelling_that_it_is_for(line):
    jobs = line.submit(task("k", "first")), line.submit(task("k", "second"))
    line.do(line.queue.fail, [(line.claim()[0], FAULT)], this_source_only=True)
    assert ([line.status(job).failed for job in jobs], [each.source for each in line.claim()]) == ([1, 0], ["second"])


def test_cancelling_one_waiter_leaves_the_other_its_task_even_across_a_restart(line):
    cancelled, kept = line.submit(task("shared"), task("own")), line.submit(task("shared"))
    line.jobs.cancel(cancelled)
    restarted = Line(line.cache)
    claimed = restarted.claim()
    assert keys(claimed) == ["shared"]
    restarted.do(restarted.queue.succeed, claimed)
    assert [(each.state, each.cancelled) for each in map(line.status, (cancelled, kept))] == [
        ("cancelled", 2),
        ("succeeded", 0),
    ]


def test_the_highest_priority_among_a_tasks_waiters_applies(line):
    line.submit(*many("usual", 20))
    line.submit(*many("idle", 20), task("shared"), priority=-5)
    urgent = line.submit(task("shared"), priority=5)
    assert keys(line.claim(1)) == ["shared"]
    line.jobs.cancel(urgent)
    line.do(line.queue.release)
    assert keys(line.claim(24)) == keys([*many("usual", 20), *many("idle", 4)])


def test_one_kernel_is_not_stuck_behind_a_large_job(line):
    line.submit(*many("large", 500))
    line.claim(40)
    line.submit(task("small"))
    assert keys(line.claim(1)) == ["small"]


def test_submitters_get_equal_shares_however_many_jobs_they_have(line):
    for name in "abc":
        line.submit(*many(name, 50), submitter="busy")
    line.submit(*many("d", 50), submitter="modest")
    assert Counter(key[0] for key in keys(line.claim(48))) == {"a": 8, "b": 8, "c": 8, "d": 24}


def test_more_jobs_than_workers_take_turns(line):
    for name in "abc":
        line.submit(*many(name, 20), submitter=name)
    served = ""
    for _ in range(6):
        line.do(line.queue.succeed, claimed := line.claim(1))
        served += claimed[0].key[0]
    assert sorted(served[:3]) == sorted(served[3:]) == ["a", "b", "c"]


def test_an_idempotency_key_is_one_submitters_for_one_request(line):
    with line.cache.database.reading() as connection:
        job = line.submit(task("k"), idempotency_key="once")
        same = Submission([ShardSpec("k0", "sm_80", "source of k", Options())], idempotency_key="once")
        assert (line.jobs.create(same), line.jobs.backlog(connection)) == (job, 1)
    assert line.submit(task("k"), idempotency_key="once", submitter="another") != job
    with pytest.raises(UsageError, match="already started another job"):
        line.submit(task("other"), idempotency_key="once")
    with pytest.raises(UsageError, match="already started another job"):
        line.jobs.create(Submission(same.specs, idempotency_key="once", project="another"))


def test_a_full_queue_refuses_but_an_empty_one_takes_anything(line):
    small = Line(line.cache, max_queued=3)
    job = small.submit(*many("k", 4))
    with pytest.raises(QueueFull, match="it has 4 shards"):
        small.submit(task("more"))
    small.jobs.cancel(job)
    assert small.status(small.submit(task("more"))).state == "queued"


def test_jobs_are_listed_newest_first_in_pages(line):
    jobs = [line.submit(task("k"), submitter=name) for name in "abab"]
    line.jobs.cancel(jobs[1])

    def listed(limit=10, **filters):
        page = list_jobs(line.cache.database, limit, **filters)
        return [jobs.index(each.id) for each in page.jobs], page.next_before

    assert [listed(3), listed(before=jobs[1])] == [([3, 2, 1], jobs[1]), ([0], None)]
    assert [listed(submitter="b")[0], listed(state="cancelled")[0]] == [[3, 1], [1]]


def test_a_job_is_keyed_again_once_no_server_has_its_toolchain(line):
    upgraded = Line(line.cache, "upgraded")
    job = line.submit(task("done"), task("left"))
    line.do(line.queue.succeed, line.claim()[:1])
    ServerRegistry(line.cache, line.jobs, "ours").report([])
    successor = ServerRegistry(line.cache, upgraded.jobs, "upgraded")
    successor.report([])
    assert [each.key for each in line.status(job).results] == ["done", "left"]
    line.cache.clock.ahead += GONE_SECONDS + 1
    successor.report([])
    assert [(each.state, each.key) for each in line.status(job).results] == [("queued", None)] * 2
    assert (line.status(job).compiled, line.claim(), upgraded.do(upgraded.jobs.backlog)) == (0, [], 2)


def test_a_kernels_targets_are_split_only_to_fill_idle_workers():
    tasks = [task(name, "one source", name) for name in ("sm_80", "gfx90a", "sm_90", "gfx942")]
    assert [len(group) for group in group_tasks(tasks, idle_workers=1)] == [4]
    halves = [[each.target for each in group] for group in group_tasks(tasks, idle_workers=2)]
    assert halves == [["gfx90a", "gfx942"], ["sm_80", "sm_90"]]
