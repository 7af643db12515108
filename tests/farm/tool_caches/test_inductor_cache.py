"""Real PyTorch against a real server. The counts are Inductor's own, and a wrapper counts the compiler's runs.

These are slow. Those that `make test` runs share a server in tests/api/protocols/test_clients.py.
"""

import functools
import os
import site

import pytest

from tests.support import ROOT
from tests.support.fresh_machine import run_inductor
from tests.support.services import free_port

pytestmark = pytest.mark.large

TRAINING = """
def loss(x, weights):
    return torch.nn.functional.gelu(x @ weights).softmax(-1).square().sum()

x, weights = torch.linspace(-1, 1, 160).reshape(4, 40), torch.linspace(0, 1, 1600).reshape(40, 40).requires_grad_()
results = [(value := each(x, weights), *torch.autograd.grad(value, weights)) for each in (torch.compile(loss), loss)]
torch.testing.assert_close(*results)
print(json.dumps(take_counts()))
"""
TUNING = """
config.max_autotune, config.pattern_matcher = True, os.environ["PATTERNS"] == "on"
x = torch.linspace(0, 1, 2 * 32 * 32).reshape(2, 32, 32)
torch.testing.assert_close(torch.compile(lambda x: torch.bmm(x, x))(x), x @ x)
print(json.dumps({"tuned": counters["inductor"]["select_algorithm_autotune"], **take_counts()}))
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
    return functools.partial(run_inductor, server, tmp_path)


def test_a_second_machine_trains_and_compiles_nothing(server, run):
    cold = run(TRAINING)
    assert (cold["graphs"], cold["autograd"], cold["compiles"] > 2, cold["warnings"]) == ([0, 2], [0, 1], True, 0)
    warm = run(TRAINING, FARM_TOKEN=server.reader)
    assert warm == {"graphs": [2, 0], "autograd": [1, 0], "compiles": 0, "warnings": 0}


def test_without_a_farm_the_program_runs_and_warns_once(run):
    counts = run(TRAINING, FARM_SERVER=f"http://127.0.0.1:{free_port()}")
    assert (counts["graphs"], counts["warnings"]) == ([0, 2], 1)


def test_a_compile_worker_reads_the_configuration_that_another_machine_found(run):
    results = [run(IN_WORKER, TORCHINDUCTOR_COMPILE_THREADS="2") for _ in range(2)]
    assert results == [{"best": None, "warnings": 0}, {"best": 64, "warnings": 0}]


def test_a_graph_that_misses_is_not_tuned_again_wherever_pytorch_is_installed(run, tmp_path):
    (tmp_path / "elsewhere").symlink_to(site.getsitepackages()[0])
    cold = run(TUNING, PATTERNS="on", TORCHINDUCTOR_VEC_ISA_OK="1")
    paths = os.pathsep.join(map(str, [ROOT, tmp_path / "elsewhere"]))
    # The other setting changes the graph's key, and not its matmul.
    warm = run(TUNING, PATTERNS="off", TORCHINDUCTOR_VEC_ISA_OK="1", PYTHONPATH=paths)
    assert (cold["tuned"], warm["graphs"], warm["tuned"], warm["compiles"]) == (1, [0, 1], 0, 0)
