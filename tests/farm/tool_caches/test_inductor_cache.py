"""Real PyTorch against a real server. The counts are Inductor's own, and a wrapper counts the compiler's runs."""

import pytest

from tests.support import need_program
from tests.support.fresh_machine import run_on_fresh_machine
from tests.support.services import free_port

PRELUDE = """
import json, os, pathlib, sys
import farm, torch
from torch._dynamo.utils import counters
from torch._inductor import codecache, config, cpu_vec_isa, remote_cache

farm.share_inductor_cache()

def take_counts():
    log = pathlib.Path(os.environ["TMPDIR"], "compiler.log")
    commands = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    counts = {
        "graphs": [counters["inductor"][f"fxgraph_cache_{each}"] for each in ("hit", "miss")],
        "autograd": [counters["aot_autograd"][f"autograd_cache_{each}"] for each in ("hit", "miss")],
        "compiles": sum(" -o " in command for command in commands),
    }
    counters.clear()
    return counts
"""
# This is cheap because it is one process, its graph has no C++, and its C++ has no headers.
SMALL = """
from concurrent.futures import ThreadPoolExecutor
from torch._inductor.utils import fresh_cache

class Choice(str):
    hash_key = str.upper

def work(seconds):
    config.cpp.vec_isa_ok = False
    torch._dynamo.reset()
    with fresh_cache():
        assert torch.compile(lambda x: x @ x)(torch.ones(2, 2)).tolist() == [[2, 2], [2, 2]]
        assert codecache.CppCodeCache.load('extern "C" int answer() { return 42; }').answer() == 42
        timings = codecache.PersistentCache().lookup([Choice("a")], "mm", "2x2", lambda _: {Choice("a"): seconds})
        remote_cache.RemoteFxGraphCache("narrow").put("key", {"width": 1})
    return take_counts() | {"timings": timings}

cold = work(1.0)
# Inductor's settings are per thread, and the one call must hold for them all.
warm = ThreadPoolExecutor().submit(work, 2.0).result()

cache = remote_cache.RemoteFxGraphCache("narrow")
before = cache.get("key")
cpu_vec_isa.valid_vec_isa_list().append(cpu_vec_isa.VecAVX2())
print(json.dumps({"cold": cold, "warm": warm, "with other vectors": [before, cache.get("key")]}))
"""
TRAINING = """
def loss(x, weights):
    return torch.nn.functional.gelu(x @ weights).softmax(-1).square().sum()

x, weights = torch.linspace(-1, 1, 160).reshape(4, 40), torch.linspace(0, 1, 1600).reshape(40, 40).requires_grad_()
results = [(value := each(x, weights), *torch.autograd.grad(value, weights)) for each in (torch.compile(loss), loss)]
torch.testing.assert_close(*results)
print(json.dumps(take_counts()))
"""
# Only a GPU's kernels are tuned one by one. So this does with Inductor's pool and its cache what such a kernel does.
IN_WORKER = """
import functools
from torch._inductor import async_compile
from triton import Config

pathlib.Path("kernels.py").write_text('''
from torch._inductor.runtime.autotune_cache import AutotuneCache

class Kernel:
    def __init__(self, settings):
        self.cache = AutotuneCache.create(settings, "/nowhere/ab/kernel.py", "configs")
        self.best = self.cache._read()

    def precompile(self, warm_cache_only): ...
    def prepare_for_pickle(self): ...
''')
import kernels

settings = {"autotune_local_cache": False, "autotune_remote_cache": config.autotune_remote_cache, "backend_hash": "gpu"}
load = functools.partial(kernels.Kernel, settings)
pool = async_compile.AsyncCompile.process_pool()
kernel, _ = pool.submit(async_compile._worker_compile_triton, load, {}, {}).result()
kernel.cache.save(Config({"XBLOCK": 64}), 1)
print(json.dumps({"best": kernel.best and kernel.best["XBLOCK"]}))
"""


@pytest.fixture
def run(server, tmp_path):
    compiler = tmp_path / "g++"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> "$TMPDIR/compiler.log"\nexec {need_program("g++")} "$@"\n')
    compiler.chmod(0o755)

    def run(script, **settings):
        defaults = {"FARM_SERVER": server.url, "FARM_TOKEN": server.writer, "CXX": str(compiler)}
        return run_on_fresh_machine(PRELUDE + script, tmp_path, **defaults | settings)

    return run


def test_graphs_binaries_and_timings_come_from_the_farm(run):
    assert run(SMALL, TORCHINDUCTOR_COMPILE_THREADS="1") == {
        "cold": {"graphs": [0, 1], "autograd": [0, 1], "compiles": 1, "timings": {"a": 1.0}},
        "warm": {"graphs": [1, 0], "autograd": [1, 0], "compiles": 0, "timings": {"a": 1.0}},
        "with other vectors": [{"width": 1}, None],
        "warnings": 0,
    }


@pytest.mark.large
def test_a_second_machine_trains_and_compiles_nothing(server, run):
    cold = run(TRAINING)
    assert (cold["graphs"], cold["autograd"], cold["compiles"] > 2, cold["warnings"]) == ([0, 2], [0, 1], True, 0)
    warm = run(TRAINING, FARM_TOKEN=server.reader)
    assert warm == {"graphs": [2, 0], "autograd": [1, 0], "compiles": 0, "warnings": 0}


@pytest.mark.large
def test_without_a_farm_the_program_runs_and_warns_once(run):
    counts = run(TRAINING, FARM_SERVER=f"http://127.0.0.1:{free_port()}")
    assert (counts["graphs"], counts["warnings"]) == ([0, 2], 1)


@pytest.mark.large
def test_a_compile_worker_reads_the_configuration_that_another_machine_found(run):
    results = [run(IN_WORKER, TORCHINDUCTOR_COMPILE_THREADS="2") for _ in range(2)]
    assert results == [{"best": None, "warnings": 0}, {"best": 64, "warnings": 0}]
