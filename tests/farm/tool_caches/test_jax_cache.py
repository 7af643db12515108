"""Real JAX against a real server. The counts are JAX's own.

These are slow. Those that `make test` runs share a server in tests/api/protocols/test_clients.py.
"""

import functools

import pytest

from tests.support.fresh_machine import JAX_COLD, JAX_WARM, run_jax
from tests.support.services import free_port

pytestmark = pytest.mark.large


@pytest.fixture
def run(server, tmp_path):
    return functools.partial(run_jax, server, tmp_path)


def test_a_reader_stores_nothing_and_another_cpu_misses(server, run, tmp_path):
    (tmp_path / "cpuinfo").write_text("flags : sse2")
    assert run("3", FARM_TOKEN=server.reader) == run("3") == run("3", OTHER_CPU=str(tmp_path / "cpuinfo")) == JAX_COLD


def test_a_local_folder_is_filled_too_and_its_path_is_not_in_the_key(run, tmp_path):
    one, other = ({"JAX_COMPILATION_CACHE_DIR": str(tmp_path / name)} for name in ("one", "other"))
    assert (run("4", **one), run("4", **other)) == (JAX_COLD, JAX_WARM)
    assert run("4", **other, FARM_SERVER=f"http://127.0.0.1:{free_port()}") == JAX_WARM


def test_without_a_farm_the_program_runs_and_warns_once(run):
    for settings in ({"FARM_SERVER": f"http://127.0.0.1:{free_port()}"}, {"FARM_SERVER": ""}, {"FARM_TOKEN": "wrong"}):
        assert run("2", **settings) == JAX_COLD | {"warnings": 1}
