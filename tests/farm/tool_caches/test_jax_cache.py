"""Real JAX against a real server. The counts are JAX's own."""

import functools

import pytest

from tests.support.fresh_machine import run_on_fresh_machine
from tests.support.services import free_port

PROGRAM = """
import collections, json, os, pathlib, sys
import farm, jax, numpy as np
from farm.tool_caches import machine

if "OTHER_CPU" in os.environ:
    machine.CPU_INFO = pathlib.Path(os.environ["OTHER_CPU"])
farm.share_jax_cache()

events = collections.Counter()
jax.monitoring.register_event_listener(lambda event, **_: events.update([event.rpartition("/")[2]]))
x, scale = np.arange(4, dtype=np.float32), float(sys.argv[1])
first, second = lambda x: x * scale + 1, lambda x: (x * scale).sum()
second.__name__ = "a_long_name_" * 100 if "JAX_COMPILATION_CACHE_DIR" not in os.environ else "short"
values = [jax.jit(function)(x).tolist() for function in (first, second)]
assert values == [(x * scale + 1).tolist(), 6 * scale]
hits = events["cache_hits"]
print(json.dumps({"hits": hits, "compiled": events["compile_requests_use_cache"] - hits}))
"""
COLD, WARM = {"hits": 0, "compiled": 2, "warnings": 0}, {"hits": 2, "compiled": 0, "warnings": 0}


@pytest.fixture
def run(server, tmp_path):
    return functools.partial(run_on_fresh_machine, PROGRAM, tmp_path, FARM_SERVER=server.url, FARM_TOKEN=server.writer)


def test_a_second_machine_compiles_nothing(server, run):
    assert run("2") == COLD
    before = server.metric("farm_lookups_total", namespace="jax", result="hit")
    assert run("2", FARM_TOKEN=server.reader) == WARM
    assert server.metric("farm_lookups_total", namespace="jax", result="hit") == before + 2


@pytest.mark.large
def test_a_reader_stores_nothing_and_another_cpu_misses(server, run, tmp_path):
    (tmp_path / "cpuinfo").write_text("flags : sse2")
    assert run("3", FARM_TOKEN=server.reader) == run("3") == run("3", OTHER_CPU=str(tmp_path / "cpuinfo")) == COLD


@pytest.mark.large
def test_a_local_folder_is_filled_too_and_its_path_is_not_in_the_key(run, tmp_path):
    one, other = ({"JAX_COMPILATION_CACHE_DIR": str(tmp_path / name)} for name in ("one", "other"))
    assert (run("4", **one), run("4", **other)) == (COLD, WARM)
    assert run("4", **other, FARM_SERVER=f"http://127.0.0.1:{free_port()}") == WARM


@pytest.mark.large
def test_without_a_farm_the_program_runs_and_warns_once(run):
    for settings in ({"FARM_SERVER": f"http://127.0.0.1:{free_port()}"}, {"FARM_SERVER": ""}, {"FARM_TOKEN": "wrong"}):
        assert run("2", **settings) == COLD | {"warnings": 1}
