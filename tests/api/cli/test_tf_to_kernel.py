"""`tf_to_kernel`'s objects, linked into a C program that stands where TensorFlow would."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import farm
from tests.support import function, rows
from tests.support.native import SUB, cc, cuobjdump, leak_checked, nvidia_images, output_of, symbols, tf_to_kernel

NAME = "Sub_GPU_DT_FLOAT_DT_FLOAT"
HARNESS = Path(__file__).with_name("tensorflow_harness.c")
INVALID_ARGUMENT, RESOURCE_EXHAUSTED = 3, 8
# As TensorFlow's build rule spells them.
BAZEL = ["--tile_sizes=256", "--unroll_factors=4", "--enable_ftz=False", "--jit=False", "--host-triple="]


def harness(folder, *flags, defines=(), run=output_of, source=SUB):
    """Gives a function from calls, each a mode and two shapes, to each call's events."""
    assert (done := tf_to_kernel(folder, *flags, source=source)).returncode == 0, done.stderr
    cc(HARNESS, "op.o", f"-DKERNEL=_mlir_ciface_{NAME}", *defines, "-pie", "-lm", "-o", "harness", cwd=folder)

    def call(*calls):
        lines = [
            " ".join(map(str, [mode, len(left), *left, 100, len(right), *right, 1])) for mode, left, right in calls
        ]
        found = [[]]
        for line in run("./harness", cwd=folder, input="\n".join(lines)).splitlines():
            found[-1].append(event := json.loads(line))
            found += [[]] * (event["event"] == "result")
        return found[:-1]

    return call


def of_kind(events, kind):
    return [
        {name: value for name, value in each.items() if name != "event"} for each in events if each["event"] == kind
    ]


def counted_from(first, shape):
    return np.arange(first, first + math.prod(shape), dtype=np.float32).reshape(shape)


def test_cpu_code_gives_values_broadcasts_and_errors_and_leaks_nothing(tmp_path):
    call = harness(tmp_path, *BAZEL, "--cpu_codegen=True", "--arch=sm_80", "--max-supported-rank=3", run=leak_checked)
    assert symbols(tmp_path / "op.o", "--defined-only", "--no-weak") == {f"_mlir_ciface_{NAME}"}
    good = [
        ("n", (2, 3), (2, 3)),
        ("n", (), (37,)),
        ("n", (), ()),
        ("n", (4, 1, 3), (5, 1)),
        ("n", (1, 2, 3, 1, 2, 1), (1, 1, 1, 2, 3)),
        ("n", (0, 3), (3,)),
        ("o", (7, 2), (2,)),
    ]
    bad = [("n", (2, 3), (4,)), ("o", (2, 3), (4,)), ("n", (2, 1, 2, 1), (2, 1, 2)), ("s", (2, 3), ()), ("m", (3,), ())]
    outcomes = call(*good, *bad)
    for (_, left, right), events in zip(good, outcomes, strict=False):
        want, (result,) = counted_from(100, left) - counted_from(1, right), of_kind(events, "result")
        assert not of_kind(events, "error")
        assert (result["shape"], result["values"]) == (list(want.shape), want.ravel().tolist())
        assert result["strides"] == [math.prod(want.shape[at + 1 :]) for at in range(want.ndim)]
    errors = [error for events in outcomes[len(good) :] for error in of_kind(events, "error")]
    assert [error["code"] for error in errors] == [*[INVALID_ARGUMENT] * 4, RESOURCE_EXHAUSTED]
    causes = ["[2, 3] and [4] do not broadcast"] * 2 + ["max_supported_rank allows 3", "not contiguous", "12 bytes"]
    assert all(cause in error["message"] for cause, error in zip(causes, errors, strict=True)), errors


def test_gpu_code_launches_from_its_fatbin_by_name_and_grid(tmp_path):
    call = harness(tmp_path, *BAZEL, "--arch=sm_80,compute_90", defines=["-DGPU"], run=leak_checked)
    imported = {name for name in symbols(tmp_path / "op.o", "--undefined-only") if name.startswith("_mlir")}
    assert imported == {f"_mlir_ciface_tf_{name}" for name in ("alloc", "dealloc", "report_error", "launch_kernel")}
    flat, general, empty, wrong = call(("n", (5000,), ()), ("n", (30, 1), (40,)), ("n", (0,), ()), ("n", (2,), (3,)))

    assert (
        nvidia_images(tmp_path / "launched.fatbin") == nvidia_images(tmp_path / "op.o") == ["sm_80.cubin", "sm_90.ptx"]
    )
    built = farm.compile(SUB, "sm_80", tile_sizes=[256], unroll_factors=[4], plain_launches=True)
    assert built.cached
    assert built.device_binary in (tmp_path / "launched.fatbin").read_bytes()
    per_thread = {each["name"]: each["elements_per_thread"] for each in built.metadata["device_functions"]}
    ptx = cuobjdump("--dump-ptx", tmp_path / "launched.fatbin")
    (first,), (second,) = of_kind(flat, "launch"), of_kind(general, "launch")
    assert first["name"] != second["name"]
    assert first["grid"] == [5, 1, 1]
    for launch, count, events in ((first, 5000, flat), (second, 1200, general)):
        assert f".entry {launch['name']}(" in ptx
        blocks = math.ceil(count / 256 / per_thread[launch["name"]])
        assert (launch["grid"], launch["block"], launch["count"]) == ([blocks, 1, 1], [256, 1, 1], count)
        assert of_kind(events, "alloc") == [{"address": events[-1]["address"], "bytes": 4 * count}]
    assert [[event["event"] for event in events] for events in (empty, wrong)] == [["result"], ["error", "result"]]


def test_a_jit_object_hands_its_source_to_tensorflow(tmp_path):
    call = harness(tmp_path, "--jit", "--tile_sizes", "128", "-unroll_factors=16B", "--enable_ftz", defines=["-DJIT=1"])
    (events,) = call(("n", (2, 3), (3,)))
    assert of_kind(events, "compile") == [{"tile": 128, "unroll": 4, "ftz": 1, "wide": 0}]
    assert of_kind(events, "execute") == [{"count": 2, "ranks": [2, 1]}]
    assert farm.compile(tmp_path / "jit.mlir", entry="main")(np.float32([5]), np.float32(2)).tolist() == [3]


def test_only_a_call_that_is_too_large_goes_to_the_jit(tmp_path):
    flags = ("--arch=sm_80", "--jit_i64_indexed_for_large_tensors=True", "--max-supported-rank=4")
    call = harness(tmp_path, *flags, defines=["-DGPU", "-DJIT=2"])
    small, large = call(("n", (9,), ()), ("h", (65536, 1), (1, 32769)))
    assert [event["event"] for event in small] == ["alloc", "launch", "result"]
    assert [event["event"] for event in large] == ["older", "compile", "execute", "result"]
    assert (large[0]["max_rank"], large[0]["cpu"], large[1]["wide"]) == (4, 0, 1)


def test_a_repeat_is_a_hit_with_the_same_bytes(tmp_path, home):
    flags = ("--arch=gfx90a:sramecc+:xnack-", "--arch=gfx942")
    assert tf_to_kernel(tmp_path, *flags).returncode == 0
    first, made = (tmp_path / "op.o").read_bytes(), rows(home, "SELECT key, created_at FROM entry_details")
    (tmp_path / "op.o").unlink()
    assert tf_to_kernel(tmp_path, *flags, source=f"// A comment.\n{SUB}").returncode == 0
    assert b"__CLANG_OFFLOAD_BUNDLE__" in first
    assert ((tmp_path / "op.o").read_bytes(), rows(home, "SELECT key, created_at FROM entry_details")) == (first, made)
    assert len(made) == 3


def test_a_large_matmul_links_for_gpus_with_and_without_tensor_cores(tmp_path):
    type_ = "tensor<2048x2048xf16>"
    body = f"%y = stablehlo.dot %x, %x : ({type_}, {type_}) -> {type_}\nreturn %y : {type_}"
    source = f"func.func @square(%x: {type_}) -> {type_} {{ {body} }}"
    assert (done := tf_to_kernel(tmp_path, "--arch=sm_70,sm_90", source=source)).returncode == 0, done.stderr
    assert b"_mlir_ciface_square" in (tmp_path / "op.o").read_bytes()


TABLE, VECTOR = np.arange(2048, dtype=np.float32) / 8, "tensor<2048xf32>"


def with_constant(value, type_=VECTOR):
    """The source of `x0 - x1 * constant`, under the name that the harness calls."""
    lines = [
        f"%c = stablehlo.constant {value} : {type_}",
        f"%p = stablehlo.multiply %x1, %c : {type_}",
        f"%y0 = stablehlo.subtract %x0, %p : {type_}",
    ]
    return function([type_] * 2, [type_], *lines).replace("@main", f"@{NAME}")


INLINE, NAMED = with_constant(f'dense<"0x{TABLE.tobytes().hex()}">'), with_constant("dense_resource<table>")


@pytest.mark.parametrize("source", [INLINE, NAMED], ids=["inline", "from a file"])
def test_cpu_code_holds_its_weights(tmp_path, source):
    np.savez(tmp_path / "op.npz", table=TABLE)
    (events,) = harness(tmp_path, "--cpu_codegen", source=source)(("n", TABLE.shape, TABLE.shape))
    want = counted_from(100, TABLE.shape) - counted_from(1, TABLE.shape) * TABLE
    assert np.array_equal(np.float32(events[-1]["values"]), want)


def test_a_jit_object_hands_over_the_values_of_weights_from_a_file(tmp_path):
    np.savez(tmp_path / "op.npz", **{"a<b>": TABLE})
    source = with_constant('dense_resource<"a<b>">')
    harness(tmp_path, "--jit", defines=["-DJIT=1"], source=source)(("n", TABLE.shape, TABLE.shape))
    assert np.array_equal(farm.compile(tmp_path / "jit.mlir")(TABLE * 0, TABLE * 0 + 1), -TABLE)


def test_weights_above_the_limit_are_refused(tmp_path):
    np.savez_compressed(tmp_path / "op.npz", table=np.zeros(count := 2**24 + 1, np.float32))
    source = with_constant("dense_resource<table>", f"tensor<{count}xf32>")
    done = tf_to_kernel(tmp_path, "--cpu_codegen", source=source)
    cause = "the weights have 67,108,868 bytes, and an object for TensorFlow holds at most 64 MiB"
    assert (done.returncode, cause in done.stderr, (tmp_path / "op.o").exists()) == (1, True, False), done.stderr


WEIGHTS = function(
    ["tensor<3xf32>"],
    ["tensor<3xf32>"],
    "%c = stablehlo.constant dense<[1.0, 2.0, 3.0]> : tensor<3xf32>",
    "%y0 = stablehlo.add %x0, %c : tensor<3xf32>",
)


@pytest.mark.parametrize(
    ("flags", "source", "code", "cause"),
    [
        ([], SUB, 2, "give --arch"),
        (["--arch=sm_80,gfx942"], SUB, 2, "NVIDIA's GPUs, for AMD's, or"),
        (["--arch=sm_80", "--jit=maybe"], SUB, 2, "give True or False"),
        (["--arch=sm_80", "--output=op.mlir"], SUB, 2, "names the input"),
        (["--arch=sm_80"], SUB.replace("func.func", "builtin.func"), 1, "op.mlir:1:"),
        (["--arch=sm_80"], WEIGHTS, 1, "uploads a constant, and TensorFlow's runtime has no callback"),
        (["--arch=sm_80"], INLINE, 1, "needs weights on the device, and TensorFlow's runtime has no callback"),
    ],
    ids=["no arch", "two vendors", "no truth", "overwrites", "old spelling", "constant", "weight"],
)
def test_what_cannot_be_built_names_its_cause_and_writes_nothing(tmp_path, flags, source, code, cause):
    done = tf_to_kernel(tmp_path, *flags, source=source)
    assert (done.returncode, cause in done.stderr) == (code, True), done.stderr
    assert ((tmp_path / "op.o").exists(), (tmp_path / "op.mlir").read_text()) == (False, source)
