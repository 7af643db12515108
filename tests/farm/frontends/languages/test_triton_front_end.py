"""Triton's front end: the variants and the IR that a manifest gives, its errors, and the answers that it keeps."""

import os
import shutil

import pytest

import farm
from farm.project.manifest import read_manifest
from tests.support.triton_projects import HEADER, SCALE, SIGNATURE, copy_example, triton_cache, write_project  # noqa: F401

KEYS = f"{SIGNATURE}\nconstants.BLOCK = 128"
# Each import of this kernel leaves a mark, so a test can count how often the user's Python has run.
OUTSIDE = """
import os, pathlib, helpers
open(__file__ + ".runs", "a").write("x")
try:
    from overrides import EXTRA
except ImportError:
    EXTRA = 0
DATA = pathlib.Path(__file__).with_name("factor.txt")
FACTOR = tl.constexpr(int(os.environ.get("FACTOR", 1000)) + EXTRA + (int(DATA.read_text()) if DATA.exists() else 0))

@triton.jit
def scale(x, y, count, stride, BLOCK: tl.constexpr):
    tl.store(y, helpers.shifted(tl.load(x)) * FACTOR)
"""
HELPERS = "SHIFT = tl.constexpr(21)\n@triton.jit\ndef shifted(x):\n    return x + SHIFT\n"


def shards_of(project):
    return {
        (each.name, target): options.language
        for each in read_manifest(project)
        for target, options in each.shards.items()
    }


def only_ir(project):
    (kernel,) = read_manifest(project)
    (ir,) = kernel.files.values()
    return ir.decode()


def test_python_runs_again_only_after_an_edit_even_one_that_keeps_size_and_time(tmp_path):
    project = write_project(tmp_path / "p", KEYS, kernel=OUTSIDE, helpers=HELPERS)
    assert "2.100000e+01" in (first := only_ir(project))
    (project / "out").mkdir()
    assert only_ir(project) == first and (project / "kernel.py.runs").read_text() == "x"
    before = (helpers := project / "helpers.py").stat()
    helpers.write_text(HEADER + HELPERS.replace("21", "37"))
    os.utime(helpers, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "3.700000e+01" in only_ir(project)


@pytest.mark.large
def test_a_variable_a_data_file_and_a_new_module_each_change_the_ir(tmp_path, monkeypatch):
    project = write_project(tmp_path / "p", KEYS, kernel=OUTSIDE, helpers=HELPERS)
    assert "1.000000e+03" in only_ir(project)
    monkeypatch.setenv("UNRELATED", "1")
    only_ir(project)
    assert (project / "kernel.py.runs").read_text() == "x"
    monkeypatch.setenv("FACTOR", "2000")
    assert "2.000000e+03" in only_ir(project)
    for text in ("1", "2"):
        (project / "factor.txt").write_text(text)
        assert f"2.00{text}000e+03" in only_ir(project)
    (project / "overrides.py").write_text("EXTRA = 30")
    assert "2.032000e+03" in only_ir(project)


@pytest.mark.large
def test_the_ir_of_a_file_that_imports_pytorch_is_kept(tmp_path):
    kernel = f"import torch\nDEVICE = triton.runtime.driver.active.get_active_torch_device()\n{OUTSIDE}"
    project = write_project(tmp_path / "p", KEYS, kernel=kernel, helpers=HELPERS)
    assert only_ir(project) == only_ir(project)
    assert (project / "kernel.py.runs").read_text() == "x"


@pytest.mark.large
def test_python_that_asks_another_program_always_runs_again(tmp_path):
    kernel = f"import subprocess\nsubprocess.run(['true'])\n{OUTSIDE}"
    project = write_project(tmp_path / "p", KEYS, kernel=kernel, helpers=HELPERS)
    assert only_ir(project) == only_ir(project)
    assert (project / "kernel.py.runs").read_text() == "xx"


def test_lists_multiply_and_share_their_ir_and_an_error_stays_with_its_shards(tmp_path):
    keys = f"{SIGNATURE}\nconstants.BLOCK = [64, 100]\nnum_warps = [2, 4]\nwaves_per_eu = 2"
    kernel = "from helpers import span\n" + SCALE.replace("tl.arange(0, BLOCK)", "span(BLOCK)")
    helpers = "@triton.jit\ndef span(N: tl.constexpr):\n    return tl.arange(0, N)\n"
    shards = shards_of(write_project(tmp_path, keys, ["sm_80", "sm_90", "gfx942"], kernel=kernel, helpers=helpers))
    good = {shard: each for shard, each in shards.items() if not each.error}
    assert {name for name, _ in good} == {"scale-BLOCK=64-num_warps=2", "scale-BLOCK=64-num_warps=4"}
    assert len(good) == 6 and len({each.files["kernel.ttir"] for each in good.values()}) == 2
    amd = good["scale-BLOCK=64-num_warps=2", "gfx942"]
    assert (amd.backend_options["num_warps"], amd.backend_options["waves_per_eu"]) == (2, 2)
    described = [(each.type, each.multiple_of, each.is_small, each.value) for each in amd.arguments]
    assert described[1:] == [("*fp32", 16, True, None), ("i32", 16, False, None), ("constexpr", 1, False, "1")]
    error = shards["scale-BLOCK=100-num_warps=2", "sm_90"].error
    assert (error.file, error.line, error.column) == ("helpers.py", 5, 12) and "power of 2" in error.message


@pytest.mark.large
def test_the_example_has_its_autotuner_s_variants_and_the_same_settings_in_any_folder(tmp_path):
    shards = shards_of(project := copy_example(tmp_path / "one"))
    assert shards["matmul-BLOCK_M=128-num_warps=8-num_stages=2", "sm_80"].constants["BLOCK_K"] == 32
    assert shards["layer_norm", "gfx942"].constants == {"BLOCK": 1024, "HAS_BIAS": True}
    assert shards_of(shutil.move(project, tmp_path / "other")) == shards


@pytest.mark.large
def test_code_that_asks_for_its_target_or_its_warps_gets_an_ir_for_each(tmp_path):
    kernel = """
ARCH = tl.constexpr(triton.runtime.driver.active.get_current_target().arch)
@triton.jit
def kernel(out):
    tl.store(out, ARCH * 1000 + tl.extra.cuda.num_warps())
"""
    project = write_project(tmp_path, 'signature.out = "*i32"\nnum_warps = [2, 8]', ["sm_80", "sm_90"], kernel=kernel)
    for each in read_manifest(project):
        for target, options in each.shards.items():
            ir = each.files[options.language.files["kernel.ttir"]].decode()
            assert f"value = {int(target[3:]) * 1000 + int(each.name[-1])} " in ir


@pytest.mark.large
def test_a_heuristic_gets_real_values_or_none_and_pins_those_that_it_reads(tmp_path):
    kernel = SCALE.replace("@triton.jit", "@triton.heuristics({'BLOCK': lambda given: given['count']})\n@triton.jit")
    with pytest.raises(farm.FarmError, match=r"farm.toml:4:.*needs the value of count"):
        read_manifest(write_project(tmp_path, SIGNATURE, kernel=kernel))
    (settings,) = shards_of(write_project(tmp_path, SIGNATURE.replace('"i32:16"', "64"), kernel=kernel)).values()
    assert settings.constants == {"BLOCK": 64} and settings.arguments[2].value == "64"


@pytest.mark.large
@pytest.mark.parametrize(
    ("kernel", "line", "message"),
    [
        ("def broken(:\n", 3, "SyntaxError"),
        ("\nimport absent_module\n", 4, "absent_module"),
        ("import os\nos.abort()\n", None, "SIGABRT"),
        (SCALE + "    tl.static_assert(BLOCK < 4, 'too large')\n", 8, "a static assertion failed: too large"),
    ],
)
def test_a_mistake_in_the_python_becomes_the_shard_s_error(tmp_path, kernel, line, message):
    (settings,) = shards_of(write_project(tmp_path, KEYS, kernel=kernel)).values()
    assert settings.error.line == line and message in settings.error.message


@pytest.mark.large
def test_python_that_hangs_is_ended(tmp_path, monkeypatch):
    read_manifest(write_project(tmp_path, KEYS))
    monkeypatch.setenv("FARM_COMPILE_SECONDS", "3")
    (settings,) = shards_of(write_project(tmp_path, KEYS, kernel="import time\ntime.sleep(1000)")).values()
    assert "time limit of 3 s" in settings.error.message


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mistakes")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (f"{SIGNATURE}\nconstants.BLOK = 4", r":5:.*no parameter 'BLOK'.*BLOCK"),
        (f"{SIGNATURE}\nconstants.count = 4", "belongs in `signature`"),
        (KEYS.replace("*fp32", "*fp33"), "unknown type 'fp33'"),
        (f"{KEYS}\nnum_warps = [4, 'many']", r":6:.*`num_warps` is a number"),
        (f"{KEYS}\ncandidates.num_warps = [4, 8]", "needs a `grid`"),
        (f"{KEYS}\nptx_options = '-o /tmp/x'", "unknown key"),
        (f"{KEYS}\nnum_warps = {list(range(200))}\nnum_stages = {list(range(200))}", "40,000 variants"),
        (f"{KEYS}\ntargets = ['compute_80']", "cubin for one architecture"),
    ],
)
def test_a_mistake_in_the_manifest_is_refused(folder, monkeypatch, keys, message):
    # With the same files and variables, these share one description of the function.
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder))
    with pytest.raises(farm.FarmError, match=message):
        read_manifest(write_project(folder, keys))
