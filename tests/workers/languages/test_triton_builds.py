"""Triton's kernels as the farm builds them: their bytes, their values under emulation, and Triton's own cache."""

import contextlib
import io
import json
import re

import httpx
import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from scipy import special

import farm
from benchmarks import triton_kernels
from farm.project.manifest import read_manifest
from farm.project.tuning_file import TuningFile, Winner
from farm.tuning.inputs import Inputs
from farm.tuning.triton_run import TritonRun
from tests.support import assert_close, assert_same, build_counts, farm_command, numbered, sha256
from tests.support.native import stand_in_drivers
from tests.support.server import Server
from tests.support.triton_projects import (  # noqa: F401
    SCALE,
    SIGNATURE,
    copy_example,
    run_python,
    triton_cache,
    write_project,
)
from workers.languages.triton.errors import first_error
from workers.languages.triton.literals import with_older_literals
from workers.pools.local import LocalPool
from workers.spec.languages.triton import Triton
from workers.spec.messages import CompileRequest, Limits, SourceRequest, language_refusal
from workers.spec.targets import TARGETS

GPUS = ("sm_80", "gfx942")
KEYWORDS = {"signature": {"x": "*fp32", "y": "*fp32", "count": "i32:16", "stride": 1}, "constants": {"BLOCK": 128}}
# This calls the kernel as its program would, up to the launch. It prints, for each GPU, whether Triton found the kernel
# in its cache and the digest of that binary, and then the digest of what Triton compiles itself.
PROGRAM = """
import hashlib, json, types, triton, kernel
from triton.backends.compiler import GPUTarget
results, x = [], triton.MockTensor(triton.language.float32)
for device, target in enumerate([GPUTarget("cuda", 80, 32), GPUTarget("hip", "gfx942", 64)]):
    driver = dict(get_current_target=lambda: target, get_current_device=lambda: device, get_current_stream=int)
    triton.runtime.driver.set_active(types.SimpleNamespace(**driver))
    hits, triton.knobs.compilation.always_compile = [], False
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    found = kernel.scale.warmup(x, x, 4096, 1, BLOCK=128, grid=(1,))
    triton.knobs.compilation.always_compile = True
    own = triton.compile(found.src, target, {"debug": False})
    assert found.metadata == own.metadata, (found.metadata, own.metadata)
    results.append([hits[0], *(hashlib.sha256(each.kernel).hexdigest() for each in (found, own))])
print(json.dumps(results))
"""


def scale_in(folder, target="sm_80", kernel=SCALE, **keywords):
    return farm.compile(write_project(folder, "", kernel=kernel) / "kernel.py", target, **KEYWORDS | keywords)


def compile_in_one_process(kernel, times):
    compiles = [CompileRequest.of(*shard) for shard in kernel.shards.items()] * times
    with contextlib.closing(LocalPool(1, Limits())) as pool:
        return pool.run(SourceRequest(source=kernel.source, files=kernel.files, compiles=compiles)).outcomes


def test_the_unchanged_program_compiles_nothing_and_gets_the_bytes_that_it_would_have_made(tmp_path):
    source = write_project(tmp_path, "") / "kernel.py"
    built = [sha256(farm.compile(source, each, line_info="absolute", **KEYWORDS).device_binary) for each in GPUS]
    assert run_python(tmp_path, PROGRAM) == [[True, each, each] for each in built]


@pytest.mark.large
def test_the_bytes_are_triton_s_in_a_folder_whose_name_is_not_ascii(tmp_path):
    built = [sha256(scale_in(tmp_path / "données", each, line_info="absolute").device_binary) for each in GPUS]
    assert run_python(tmp_path / "données", PROGRAM) == [[True, each, each] for each in built]


def matmul_in(folder, rows):
    """Return the example's matmul in a configuration for gfx942, and its number among the benchmark's shards."""
    config = {"BLOCK_M": rows, "BLOCK_N": 32, "BLOCK_K": 16, "num_warps": 8, "num_stages": 2}
    number = 4 * triton_kernels.configurations(100).index(("matmul", config)) + 2
    manifest = triton_kernels.manifest([("matmul", config)])
    (copy_example(folder) / "farm.toml").write_text(manifest)
    return *read_manifest(folder, ["gfx942"]), number


def test_a_loop_s_variables_keep_their_lines_on_the_way_to_the_worker(tmp_path):
    """In this configuration, one instruction takes its line from the variable that the loop carries."""
    kernel, number = matmul_in(tmp_path / "p", 32)
    (outcome,) = compile_in_one_process(kernel, 1)
    assert triton_kernels.run_alone(tmp_path / "p", 100, [number]) == [f"gfx942 {sha256(outcome.artifacts['hsaco'])}"]


@pytest.mark.large
def test_equal_keys_give_equal_bytes_where_triton_s_depend_on_the_heap(tmp_path):
    """Triton's LLVM orders an addition in this configuration by whether malloc has used an address again."""
    kernel, number = matmul_in(tmp_path / "p", 64)
    (built,) = {sha256(each.artifacts["hsaco"]) for each in compile_in_one_process(kernel, 12)}
    assert f"gfx942 {built}" in triton_kernels.other_results(tmp_path / "p", 100, number)


@pytest.mark.large
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_the_default_differs_from_triton_s_binary_only_in_its_debug_information(tmp_path, target):
    def sections(line_info):
        image = ELFFile(io.BytesIO(scale_in(tmp_path, target, line_info=line_info).device_binary))
        return {each.name: each.data() for each in image.iter_sections()}

    relative, absolute = sections("relative"), sections("absolute")
    differing = [name for name in relative | absolute if relative[name] != absolute[name]]
    assert differing and all("debug" in name for name in differing), differing
    assert not any(str(tmp_path).encode() in each for each in relative.values())


@pytest.mark.large
def test_without_line_information_the_bytes_are_triton_s_in_any_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    built = [sha256(scale_in(tmp_path / "one", each).device_binary) for each in GPUS]
    assert run_python(write_project(tmp_path / "other", ""), PROGRAM) == [[True, each, each] for each in built]


@pytest.mark.parametrize("target", ["sm_80", pytest.param("gfx942", marks=pytest.mark.exhaustive)])
def test_a_loaded_kernel_runs_and_refuses_what_it_was_not_specialized_for(tmp_path, target):
    scale_in(tmp_path, target, grid=["cdiv(count, BLOCK)"], emulate=True).save(tmp_path / "out")
    kernel, x, y = farm.load(tmp_path / "out", emulate=True), numbered(160), np.zeros(160, "f4")
    kernel.launch(None, None, x, y, 160, 1)
    assert_same(y, x * 3)
    assert kernel.launches[0].grid == (2, 1, 1)
    for arguments, message in (
        ((x, y, 150, 1), "multiple of 16"),
        ((x[1:], y, 16, 1), "is at 0x"),
        ((x, y, 16, 2), "for 1"),
    ):
        with pytest.raises(farm.ArgumentError, match=message):
            kernel.launch(None, None, *arguments)


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", GPUS)
def test_the_example_s_kernels_are_right(tmp_path, target):
    source, random = copy_example(tmp_path / "example") / "kernels.py", np.random.default_rng(0)

    def run(function, grid, arguments, **constants):
        signature = {name: "*fp16" if isinstance(each, np.ndarray) else each for name, each in arguments.items()}
        keywords = {"function": function, "signature": signature, "configs": [constants], "emulate": True}
        farm.compile(source, target, **keywords).launch(grid, None, *arguments.values())

    a, b, c, y = random.standard_normal((4, 48, 48)).astype("f2")
    wide = a.astype(float)
    run("matmul", 4, {"a": a, "b": b, "c": c, "M": 48, "N": 48, "K": 48}, BLOCK_M=32, BLOCK_N=32, BLOCK_K=32)
    assert_close(c, (wide @ b).astype("f2"), slack=4)
    run("softmax", 48, {"x": a, "y": y, "rows": 48, "columns": 48}, BLOCK=64)
    assert_close(y, special.softmax(wide, 1).astype("f2"))
    rest = {"y": y, "rows": 48, "columns": 48, "epsilon": 1e-5}
    run("layer_norm", 48, {"x": a, "scale": b[0], "bias": None} | rest, BLOCK=32)
    want = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5) * b[0]
    assert_close(y, want.astype("f2"), slack=4)
    q, k, v, out = random.standard_normal((4, 40, 16)).astype("f2")
    tensors = {"q": q, "k": k, "v": v, "out": out, "length": 40}
    run("attention", 2, tensors, HEAD=16, CAUSAL=True, BLOCK_M=32, BLOCK_N=16, num_warps=1, num_stages=1)
    scores = np.where(np.tri(40), q.astype(float) @ k.T / 4, -np.inf)
    np.testing.assert_allclose(out, special.softmax(scores, 1) @ v, atol=4e-3)


@pytest.mark.exhaustive
def test_a_kernel_gets_its_scratch_memory(tmp_path):
    kernel = """
@triton.jit
def kernel(x, y):
    rows = tl.make_tensor_descriptor(x, [32, 32], [32, 1], [16, 32]).load([tl.program_id(0) * 16, 0])
    tl.store(y + (tl.program_id(0) * 16 + tl.arange(0, 16))[:, None] * 32 + tl.arange(0, 32)[None, :], rows)
"""
    built = scale_in(tmp_path, "sm_90", kernel, signature={"x": "*fp32", "y": "*fp32"}, constants={})
    assert built.scratch_bytes(2) == 256
    with pytest.raises(farm.ArgumentError, match="`scratch` must have 256 bytes"):
        built.launch(2, None, numbered(32, 32), numbered(32, 32), scratch=np.zeros(8, "u1"))


@pytest.mark.large
@pytest.mark.parametrize(
    ("target", "line", "message"),
    [
        (
            "gfx942",
            "tl.inline_asm_elementwise('.incbin \"SECRET\"', '=v,v', [at], tl.int32, False, 1)",
            "not find incbin",
        ),
        (
            "sm_80",
            "tl.inline_asm_elementwise('nonsense $0, $1;', '=r,r', [at], tl.int32, False, 1)",
            r"kernel.py:8:.*nonsense",
        ),
        # LLVM only prints these errors, and Triton returns a binary that lacks the statement.
        (
            "gfx942",
            "tl.inline_asm_elementwise('mov.b32 $0, $1;', '=f,f', [at], tl.int32, False, 1)",
            r"kernel.py:8:.*constraint 'f'",
        ),
        (
            "sm_80",
            "tl.inline_asm_elementwise('mov.b32 $0, $1;', '=v,v', [at], tl.int32, False, 1)",
            r"kernel.py:8:.*constraint 'v'",
        ),
        (
            "gfx942",
            "tl.inline_asm_elementwise('nonsense $0, $1', '=v,v', [at], tl.int32, False, 1)",
            r"kernel.py:8:.*instruction",
        ),
        ("sm_80", "tl.inline_asm_elementwise('mov.b32 $0, $1;', '=r,r', [at], tl.int32, False, 3)", r"kernel.py:8:"),
    ],
)
def test_an_error_in_the_back_end_is_reported_and_no_file_is_read(tmp_path, target, line, message):
    (tmp_path / "secret").write_text("abcd")
    with pytest.raises(farm.CompileError, match=message):
        scale_in(tmp_path, target, f"{SCALE}    {line.replace('SECRET', str(tmp_path / 'secret'))}\n")


@pytest.mark.large
def test_a_server_builds_the_same_bytes_for_another_folder_whatever_its_knobs(tmp_path, home, monkeypatch):
    keys, targets = f"{SIGNATURE}\nconstants.BLOCK = 128", [*GPUS, "sm_100"]
    project, other = (write_project(tmp_path / name, keys, targets) for name in ("one", "other"))
    assert build_counts("build", project, "--write-lock", "--link", tmp_path / "linked") == (0, 3, 0)
    with monkeypatch.context() as patch:
        for name in ("DISABLE_PTXAS_OPT", "DISABLE_LLVM_OPT", "TRITON_DISABLE_LINE_INFO"):
            patch.setenv(name, "1")
        server = Server(tmp_path)
    with contextlib.closing(server):
        arguments = ("--server", server.url, "--locked", "--lock-file", project / "farm.lock")
        assert build_counts("build", other, *arguments) == (0, 3, 0)
    write_project(project, keys, targets, kernel=SCALE.replace("* 3", "* 5"))
    assert "the file kernel.ttir differs" in farm_command("explain", project).stdout


@pytest.mark.large
def test_the_dashboard_shows_the_function_s_name_and_its_dynamic_shared_memory(tmp_path):
    kernel = "@triton.jit\ndef sum_kernel(x):\n    tl.store(x, tl.sum(tl.load(x + tl.arange(0, 1024))))\n"
    source = write_project(tmp_path, "", kernel=kernel) / "kernel.py"
    with contextlib.closing(Server(tmp_path)) as server, farm.Client(server.url) as client:
        request = {"name": "k", "source": source, "options": {"signature": {"x": "*fp32"}}}
        job = client.wait(client.submit([request], "sm_80"))
        page = httpx.get(f"{server.url}/jobs/{job.id}/shards/0").text
    text = " ".join(re.sub("<[^>]*>", " ", page).split())
    # Each of four warps has one partial sum.
    assert re.search(r"Resources sum_kernel .* Shared memory 16 B .* arguments x: \*fp32", text), text


def test_a_client_with_another_version_is_told():
    failure = language_refusal(Triton(version="3.9.7"), TARGETS["sm_80"], "the farm")
    assert failure.message == "the client has triton 3.9.7, and the farm has 3.9.0"


def test_floats_are_respelled_by_their_types():
    code = 'f(double 1.000000e-01, float 1.000000e-01, half -inf, bfloat 1.007810e+00, half f0x3C01) "+inf"'
    want = 'f(double 0x3FB999999999999A, float 0x3FB99999A0000000, half 0xHFC00, bfloat 0xR3F81, half 0xH3C01) "+inf"'
    assert with_older_literals(code) == want


TUNED = """
signature = { x = "*fp32[count]", y = "*fp32[count]", count = 320, stride = 1 }
grid = ["cdiv(count, BLOCK)"]
candidates = { BLOCK = [128, 256, 100], num_warps = [4, 64] }
"""


@pytest.mark.large
def test_a_winner_is_built_and_an_entry_that_is_no_candidate_is_stale(tmp_path, home):
    project = write_project(tmp_path / "project", TUNED, ["sm_80", "sm_86"])
    file = TuningFile(project / "farm.tuning.toml")
    file.replace("scale", "sm_80", {"scale": Winner({"BLOCK": 256})})
    file.replace("scale", "sm_86", {"scale": Winner({"BLOCK": 512})})
    (kernel,) = read_manifest(project)
    assert [each.language.constants["BLOCK"] for each in kernel.shards.values()] == [256, 128]
    assert (
        "sm_86: the tuning of scale is stale"
        in farm_command("build", project, "--emulate", "-o", tmp_path / "out").stderr
    )
    winner, default = (farm.load(tmp_path / "out", each, emulate=True) for each in kernel.shards)
    run = TritonRun(default, Inputs())
    x, y = run.results(winner)
    assert_same(y, x * 3)
    assert_same(y, run.expected[1])


@pytest.mark.large
def test_candidates_are_timed_or_dropped(tmp_path, home):
    """The stand-in driver runs no device code, so this shows the search, and neither values nor times."""
    stand_in_drivers(tmp_path)
    driver = {"LD_LIBRARY_PATH": str(tmp_path / "cuda"), "DEVICE": "sm_80"}
    done = farm_command("tune", write_project(tmp_path / "project", TUNED), "--json", **driver)
    (report,) = json.loads(done.stdout)["results"]
    reasons = {json.dumps(each["config"]): each["reason"] for each in report["dropped"]}
    assert report["seconds"] and report["tried"] == 3 and len(reasons) == 2, report
    assert "power of 2" in reasons['{"BLOCK": 100}'] and "does not fit" in reasons['{"num_warps": 64}']


def test_a_pass_s_error_is_placed_at_the_user_s_call():
    log = "triton/language/standard.py:263:36: error: bad op\nsoftmax.py:14:22: note: called from\n"
    error = first_error(log)
    assert (error.file, error.line, error.column, error.message) == ("softmax.py", 14, 22, "bad op")
