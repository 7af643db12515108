"""The local pool, and the sandbox that its compile processes run in."""

import contextlib

import psutil
import pytest

from tests.support import ADD, CRASHES, chain, function, wait_until
from workers.pools.local import LocalPool
from workers.spec.messages import CompileRequest, Limits, SourceRequest
from workers.spec.options import Options


def request(source, *targets, **options):
    compiles = [CompileRequest.of(name, Options(**options)) for name in targets]
    return SourceRequest(source=source.encode(), compiles=compiles)


def failures(pool, *arguments, **options):
    return [outcome.failure for outcome in pool.submit(request(*arguments, **options)).result().outcomes]


def compile_process(pool):
    return psutil.Process(int(pool.submit(request(ADD)).result().worker.rpartition(":")[2]))


@pytest.fixture
def pool(request):
    with contextlib.closing(LocalPool(1, getattr(request, "param", Limits()))) as pool:
        yield pool


def test_a_crash_names_its_signal_and_stage_and_the_next_kernel_compiles(pool):
    first, second = failures(pool, CRASHES, "sm_80", "gfx942")
    assert (first.kind, first.stage, first) == ("crash", "parse", second)
    assert "SIGSEGV" in first.message
    assert failures(pool, ADD, "sm_80") == [None]


@pytest.mark.parametrize("pool", [Limits(seconds=2)], indirect=True)
def test_a_hang_fails_only_the_targets_that_needed_its_stage(pool):
    # Inlining and unrolling this for a GPU takes minutes. For a CPU it is a few hundred calls.
    on_cpu, on_gpu, on_cpu_again = failures(pool, chain(300), "x86-64", "sm_80", "aarch64", unroll_factors=64)
    assert (on_cpu, on_cpu_again, on_gpu.kind) == (None, None, "crash")
    assert "time limit of 2 s" in on_gpu.message


@pytest.mark.parametrize("pool", [Limits(memory_mib=500)], indirect=True)
def test_a_kernel_that_eats_memory_is_stopped_at_the_limit(pool):
    (failure,) = failures(pool, chain(1000), "sm_80", unroll_factors=64)
    assert (failure.kind, "memory limit of 500 MiB" in failure.message) == ("crash", True)
    assert failures(pool, ADD, "sm_80") == [None]


@pytest.mark.parametrize("strike", [psutil.Process.kill, psutil.Process.suspend])
def test_a_process_that_something_else_killed_or_froze_is_not_the_kernels_fault(pool, strike, monkeypatch):
    monkeypatch.setattr("workers.sandbox.stalls.STALL_SECONDS", 1)
    assert failures(pool, ADD, "gfx942") == [None]
    for linker in compile_process(pool).children(recursive=True):
        strike(linker)
    assert failures(pool, ADD, "gfx942") == [None]
    # With the fork server struck too, nobody is left to end the compile process or to make another.
    for process in (worker := compile_process(pool), worker.parent()):
        strike(process)
    assert failures(pool, ADD, "sm_80") == [None]


def test_closing_ends_every_process_even_in_the_middle_of_work(pool):
    failures(pool, ADD, "gfx942")
    worker = compile_process(pool)
    family = [worker.parent(), worker, *worker.children(recursive=True)]
    pool.submit(request(chain(1000), "sm_80", unroll_factors=64))
    wait_until(lambda: worker.status() == psutil.STATUS_RUNNING)
    pool.close()
    assert [process for process in family if process.is_running()] == []


def test_a_closed_pool_holds_no_descriptor():
    before = psutil.Process().num_fds()
    LocalPool(1, Limits()).close()
    assert psutil.Process().num_fds() <= before


def test_a_compile_keyed_for_another_toolchain_is_refused(pool):
    wanted = CompileRequest(target="sm_80", options=Options(), toolchain="0" * 64)
    (outcome,) = pool.submit(SourceRequest(source=ADD.encode(), compiles=[wanted])).result().outcomes
    assert (outcome.failure.kind, outcome.artifacts) == ("fault", {})


def test_bytes_do_not_depend_on_company_order_or_history(pool):
    source = function(["tensor<?xf64>"] * 2, ["tensor<?xf64>"], "%y0 = stablehlo.power %x0, %x1 : tensor<?xf64>")
    targets = ["sm_80", "sm_90", "compute_90", "gfx90a", "gfx942", "sim", "x86-64-v3"]
    together = pool.submit(request(source, *targets)).result().outcomes
    with contextlib.closing(LocalPool(1, Limits())) as other:
        failures(other, ADD, *targets, enable_ftz=True)
        alone = [other.submit(request("// moved\n" + source, name)).result().outcomes[0] for name in targets[::-1]]
    assert [(each.artifacts, each.metadata) for each in together] == [
        (each.artifacts, each.metadata) for each in alone[::-1]
    ]
    assert all(each.artifacts for each in together)
