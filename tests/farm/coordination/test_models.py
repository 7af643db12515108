"""A model's kernels are tasks and entries of their own, and its weights are blobs that no program's key covers."""

import contextlib

import numpy as np
import pytest
from sqlalchemy import func, select

from cache.index.schema import entries, tasks
from cache.keys import digest_of
from cache.maintenance.repack import repack
from cache.records import INTERMEDIATE
from cache.removal import Removed
from cache.stores.store import blob_name
from farm.coordination.coordinator import Coordinator
from farm.coordination.job_status import job_status
from farm.coordination.jobs import Submission
from farm.spec.shards import ShardSpec
from tests.support import chain, function
from tests.support.caches import harm, on_usual_pairs
from tests.support.layers import layers
from workers.pools.local import LocalPool
from workers.spec.messages import CompileRequest, Limits, SourceRequest
from workers.spec.options import Options
from workers.spec.weights import SuppliedTensor, with_table

WIDTHS = [5, 6, 7, 8, 9]
MODEL = layers(WIDTHS, ["tanh", "abs", "negate", "abs"])
GPUS = ("sm_80", "gfx942")
on_a_folder = pytest.mark.parametrize(("store_url", "new_index"), [("folder", "sqlite")], indirect=True)


class WatchedPool(LocalPool):
    """Lists the batches that it is given, and lets a test act just before each assignment starts."""

    def assign(self, assignment):
        self.batches += assignment.batches
        self.before(assignment.batches[0])
        return super().assign(assignment)

    def steps(self):
        """Return the step and the number of tasks of each batch since the last call."""
        batches, self.batches = self.batches, []
        return [(batch.step, len(batch.parts)) for batch in batches]


@pytest.fixture(scope="module")
def shared_pool():
    with contextlib.closing(WatchedPool(2, Limits())) as opened:
        yield opened


@pytest.fixture
def pool(shared_pool):
    shared_pool.batches, shared_pool.before = [], lambda batch: None
    return shared_pool


def submission(cache, source, targets=GPUS, **options):
    source = source if isinstance(source, bytes) else source.encode()
    cache.add_blobs([source])
    return Submission([ShardSpec("model", target, digest_of(source), Options(**options)) for target in targets])


def build(cache, pool, *arguments, **options):
    results = Coordinator(cache, pool, pool).run(submission(cache, *arguments, **options), lambda status: None).results
    assert count(cache, tasks) == 0
    return results


def count(cache, table, *conditions):
    with cache.database.reading() as connection:
        return connection.scalar(select(func.count()).select_from(table).where(*conditions))


def built_in_one_go(pool, source, target):
    request = SourceRequest(source=source.encode(), compiles=(CompileRequest.of(target, Options()),))
    (outcome,) = pool.run(request).outcomes
    return {name: digest_of(data) for name, data in outcome.artifacts.items()}, outcome.metadata


def compiled_ops(result):
    return [(*sorted(kernel.ops), *kernel.lines) for kernel in result.kernels if kernel.state == "compiled"]


def evict_pieces(cache):
    with cache.removing(Removed()) as removal:
        removal.entries(entries.c.namespace == INTERMEDIATE)


@on_usual_pairs
def test_an_edit_compiles_only_its_kernel_and_gives_the_bytes_of_a_build_in_one_go(cache, pool):
    # A source of this size is planned once, even though a second worker is idle.
    cold = build(cache, pool, MODEL + "\n" * 5000)
    steps = pool.steps()
    assert (steps[0], steps[-2:]) == (("plan", 2), [("assembly", 1)] * 2)
    assert sorted(steps[1:-2]) == [("host", 2), *[("kernel", 2)] * 4]
    assert all(kernel.state == "compiled" and kernel.seconds > 0 for each in cold for kernel in each.kernels)

    edited = layers(WIDTHS, ["tanh", "sine", "negate", "abs"])
    for result in build(cache, pool, edited):
        assert (result.state, compiled_ops(result)) == ("compiled", [("stablehlo.dot", "stablehlo.sine", "4-5")])
        assert (result.artifacts, result.metadata) == built_in_one_go(pool, edited, result.target)
    assert sum(tasks for step, tasks in pool.steps() if step == "kernel") == len(GPUS)

    # Another model shares the kernels too, under another entry's name and an option that no kernel reads.
    other = layers(WIDTHS[1:], ["abs", "negate", "abs"]).replace("@main", "@other")
    assert [compiled_ops(each) for each in build(cache, pool, other, max_supported_rank=3)] == [[], []]
    assert [len(compiled_ops(each)) for each in build(cache, pool, other, ["sm_80"], enable_ftz=True)] == [3]

    # The lines that an entry was built with do not hold for another spelling.
    lines = [kernel.lines for kernel in build(cache, pool, edited)[0].kernels]
    assert lines == [["2-3"], ["4-5"], ["6-7"], ["8-9"]]
    respelled = build(cache, pool, "// A comment.\n" + edited)[0]
    assert [(kernel.state, kernel.lines) for kernel in respelled.kernels] == [("hit", [])] * 4


@on_a_folder
def test_a_program_of_one_kernel_is_one_task_and_one_entry(cache, pool):
    (result,) = build(cache, pool, chain(20), ["sm_80"])
    assert (result.kernels, pool.steps(), count(cache, entries)) == ([], [("plan", 1)], 1)


@pytest.mark.parametrize(("store_url", "new_index"), [("s3", "sqlite")], indirect=True)
def test_a_source_that_moves_to_another_pack_after_its_task_was_sent_is_still_built(cache, pool):
    def move(batch):
        with cache.removing(Removed()) as removal:
            removal.blobs_and_their_entries([digest_of(b"its neighbour")])
        repack(cache, tolerated_bytes=0)

    cache.add_blobs([(source := chain(2).encode()), b"its neighbour"])
    pool.before = move
    (result,) = build(cache, pool, source, ["sm_80"])
    assert (result.state, pool.steps()) == ("compiled", [("plan", 1)] * 2)


@on_usual_pairs
@pytest.mark.parametrize("lost", ["a kernel", "the plan"])
def test_a_piece_that_is_lost_before_the_assembly_is_built_again(cache, pool, lost):
    def lose(batch):
        if batch.step == ("assembly" if lost == "a kernel" else "host"):
            digest = batch.inputs[-1].artifacts["object"] if batch.inputs else batch.source
            harm(cache, blob_name(digest), bytes(cache.blob_sizes([digest])[digest]))
            pool.before = lambda batch: None

    pool.before = lose
    (result,) = build(cache, pool, MODEL, ["gfx942"])
    assert (result.artifacts, result.metadata) == built_in_one_go(pool, MODEL, "gfx942")
    steps = [step for step, _ in pool.steps()]
    assert (steps.count("plan"), steps.count("kernel")) == (1, 5) if lost == "a kernel" else steps.count("plan") == 2


@on_a_folder
def test_a_model_is_built_even_if_its_pieces_are_evicted_as_fast_as_they_come(cache, pool):
    pool.before = lambda batch: evict_pieces(cache)
    (result,) = build(cache, pool, MODEL, ["gfx942"])
    assert (result.artifacts, result.metadata) == built_in_one_go(pool, MODEL, "gfx942")
    assert pool.steps()[-1] == ("whole", 1)


@on_usual_pairs
def test_a_kernel_that_fails_is_named_by_its_place_and_the_others_stay_cached(cache, pool):
    def with_width(width):
        return layers([5, 6, 7, width], ["tanh", "abs", "negate"])

    for source, line in ((with_width(2**29), 6), ("\n" + with_width(2**29), 7)):
        (result,) = build(cache, pool, source, ["sm_80"])
        assert (result.failure.kind, result.failure.line) == ("diagnostic", line)
        assert "32-bit indices" in result.error and f"stablehlo.dot at line {line}-{line + 1})" in result.error
    assert len(compiled_ops(build(cache, pool, with_width(8), ["sm_80"])[0])) == 1


@on_a_folder
def test_a_kernel_that_crashes_the_compiler_is_named_by_its_place(cache):
    vector = "tensor<?xf32>"
    slow = chain(1000).replace("%y0 =", "%slow =").splitlines()[1:-2]
    others = [
        f"%y0 = stablehlo.dot %slow, %slow : ({vector}, {vector}) -> tensor<f32>",
        "%y1 = stablehlo.iota dim = 0 : tensor<9xf32>",
    ]
    source = function([vector], ["tensor<f32>", "tensor<9xf32>"], *slow, *others)
    with contextlib.closing(LocalPool(2, Limits(memory_mib=500))) as small:
        (result,) = build(cache, small, source, ["sm_80"], unroll_factors=64)
    assert (result.failure.kind, result.failure.line) == ("crash", 1001)
    assert "memory limit" in result.error and "from stablehlo.sine at line 2-1001)" in result.error
    # These are the plan, the host code, the iota, and the dot's three kernels.
    assert count(cache, entries) == 6


@on_usual_pairs
def test_jobs_share_pieces_in_flight_and_cancelling_one_leaves_the_others_theirs(cache, pool):
    coordinator = Coordinator(cache, pool, pool, "shared", max_queued=100)
    sources = (MODEL, layers(WIDTHS, ["tanh", "abs", "cosine", "abs"]))
    kept, cancelled = (coordinator.jobs.create(submission(cache, source, ["gfx942"])) for source in sources)
    while coordinator.planner.plan():
        pass
    # A model's host code is asked for together with its kernels.
    while [batch.step for batch in pool.batches].count("host") < 2:
        coordinator.dispatcher.step(0.05)
    coordinator.jobs.cancel(cancelled)
    while not job_status(cache.database, kept).is_finished:
        coordinator.dispatcher.step(0.05)
    coordinator.dispatcher.stop()
    assert (job_status(cache.database, kept).compiled, count(cache, tasks)) == (1, 0)
    kernels = [batch.source for batch in pool.batches if batch.step == "kernel"]
    assert len(kernels) == len(set(kernels))


def with_constants(matrix, bias):
    def constant(name, array, type_):
        return f'%{name} = stablehlo.constant dense<"0x{array.tobytes().hex()}"> : {type_}'

    row, square = "tensor<32xf32>", "tensor<32x32xf32>"
    lines = [constant("w", matrix, square), constant("b", bias, row)]
    lines += [f"%p = stablehlo.dot %x0, %w : ({row}, {square}) -> {row}", f"%y0 = stablehlo.add %p, %b : {row}"]
    return function([row], [row], *lines)


@on_usual_pairs
def test_new_values_for_the_weights_compile_nothing(cache, pool):
    random = np.random.default_rng(0)
    versions = [[random.random(shape, np.float32) for shape in ((32, 32), 32)] for _ in range(2)]
    first = build(cache, pool, with_constants(*versions[0]))
    pool.steps()
    second = build(cache, pool, with_constants(*versions[1]))
    assert {step for step, _ in pool.steps()} == {"bind"}
    for old, new in zip(first, second, strict=True):
        assert (old.state, new.state, new.key != old.key, new.metadata) == ("compiled", "hit", True, old.metadata)
        weights = {f"weight:constant.{number}": digest_of(each.tobytes()) for number, each in enumerate(versions[1])}
        assert new.artifacts == old.artifacts | weights
        assert [cache.read(digest) for digest in weights.values()] == [each.tobytes() for each in versions[1]]


@on_a_folder
def test_a_weight_that_was_never_stored_is_named(cache, pool):
    vector = "tensor<4xf32>"
    code = function([], [vector], f"%y0 = stablehlo.constant dense_resource<bias> : {vector}")
    source = with_table(code.encode(), {"bias": SuppliedTensor(digest_of(bytes(16)), 16)})
    assert "the weight 'bias'" in build(cache, pool, source, ["sm_80"])[0].error
    cache.add_blobs([bytes(16)])
    assert build(cache, pool, source, ["sm_80"])[0].state == "compiled"
