"""The benchmark's kernels on GPUs: their assembly, and their values on the simulator and under emulation."""

import json
import re

import numpy as np
import pytest

import farm
from benchmarks.kernel_set import KERNELS, gpu_source
from tests.support import DTYPES, assert_same, farm_command, one_op, write_project
from tests.workers.compiler.xla import assert_agree, by_xla, check, every_form, jax, random

jnp = jax.numpy
# For PTX, and for AMD's assembly.
MARKS = {
    "wide load": (r"ld\.global(\.nc)?\.(v4\.[bfu]32|v2\.[bfu]64)", "global_load_dwordx4"),
    "wide store": (r"st\.global\.(v4\.[bfu]32|v2\.[bfu]64)", "global_store_dwordx4"),
    "shuffle": (r"shfl\.sync\.bfly", r"ds_bpermute_b32|_dpp\b|ds_swizzle"),
    "shared memory": (r"st\.shared", r"ds_write"),
    "barrier": (r"bar(rier)?\.sync", "s_barrier"),
    "division": (r"\b(div|rem)\.[su](32|64)", r"v_rcp_iflag_f32"),
}
WIDE, TEAMS, TILES = {"wide load", "wide store"}, {"shuffle", "shared memory", "barrier"}, {"shared memory", "barrier"}
EXPECTED = {
    **dict.fromkeys(("add", "broadcast_add", "tanh", "gelu", "adam"), WIDE),
    **dict.fromkeys(("row_sum", "full_sum"), TEAMS | {"wide load"}),
    **dict.fromkeys(("column_sum", "softmax", "layer_norm"), WIDE | TEAMS),
    **dict.fromkeys(("transpose", "matmul"), WIDE | TILES),
}
GPUS = ("sm_90", "gfx942")


def marks_of(folder, name, gpu):
    is_amd = gpu.startswith("gfx")
    code = next((folder / "stages" / name / gpu).glob("*.s" if is_amd else "*.ptx")).read_text()
    return {mark for mark, patterns in MARKS.items() if re.search(patterns[is_amd], code)}


def dumped(folder, sources):
    built = farm_command("build", write_project(folder, sources, GPUS), "-o", "out", "--dump-stages=stages", cwd=folder)
    assert built.returncode == 0, built.stderr
    return folder


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return dumped(tmp_path_factory.mktemp("kernels"), {name: gpu_source(name) for name in KERNELS})


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", KERNELS)
def test_the_assembly_has_what_belongs_in_it_and_no_spills(built, name, gpu):
    assert marks_of(built, name, gpu) == EXPECTED[name]
    functions = json.loads((built / "out" / name / "metadata.json").read_text())["targets"][gpu]["device_functions"]
    assert {(each["spill_bytes"], each["stack_bytes"]) for each in functions} == {(0, 0)}
    assert len(functions) == (2 if name in ("column_sum", "full_sum") else 1)


def test_every_type_of_element_moves_sixteen_bytes_at_a_time(tmp_path):
    types = {re.sub(r"\W", "", each): f"tensor<?x{each}>" for each in (*DTYPES, "f8E4M3FN") if "ui" not in each}
    sources = {name: one_op("stablehlo.select", ["tensor<i1>", type_, type_], type_) for name, type_ in types.items()}
    dumped(tmp_path, sources)
    assert [(name, gpu) for name in types for gpu in GPUS if not marks_of(tmp_path, name, gpu) >= WIDE] == []


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, gpu, marks=() if gpu == GPUS[number % 2] else pytest.mark.exhaustive)
        for number, name in enumerate(KERNELS)
        for gpu in GPUS
    ],
)
def test_emulation_finds_them_right(name, target):
    """Rows as long as those whose assembly is read, so the schedule is the same; and then ragged ones."""
    kernel = KERNELS[name]
    whole = {"matmul": (128, 128), "column_sum": (2048, 64), "transpose": (64, 96)}.get(name, (5, 8192))
    for shape in (whole, (67, 67) if name == "matmul" else (37, 203)):
        arrays = kernel.arrays(*shape)
        assert_agree(
            farm.compile(kernel.source(*shape), target, emulate=True)(*arrays), by_xla(kernel.jitted(), *arrays)
        )


# One of each generation whose final code differs from that of the targets above.
OLDEST_AND_NEWEST = ("sm_50", "compute_100f", "gfx900", "gfx1201")
IN_BETWEEN = ("sm_53", "compute_60", "sm_70", "compute_90a", "gfx908", "gfx950", "gfx1030")


@pytest.mark.parametrize(
    "gpu", [*OLDEST_AND_NEWEST, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in IN_BETWEEN)]
)
def test_every_generation_of_gpu_gets_right_code(gpu):
    def work(x, w):
        return jax.nn.softmax(x), x.astype("f4").T @ w, w[:, :9].max(1)

    check(work, random(40, 300, dtype=np.float16), random(40, 20), targets=[gpu], emulate=True)


@pytest.mark.parametrize(
    ("target", "device"),
    [
        ("sim", {"max_blocks": 3}),
        ("sim64", {"shared_memory_per_block": 0, "max_threads_per_block": 96}),
        *(
            pytest.param(*each, marks=pytest.mark.exhaustive)
            for each in [
                ("sim", {}),
                ("sim64", {"max_blocks": 3}),
                ("sim", {"shared_memory_per_block": 0}),
                ("sim64", {"max_threads_per_block": 96}),
            ]
        ),
    ],
    ids=str,
)
def test_any_device_and_any_shape(target, device):
    arrays = [[random(*shape), random(shape[1], 21)] for shape in ((1, 1), (70, 64), (3, 1030), (33, 45))]
    shapes = ["rows, columns", "columns, _"]
    program = check(every_form, *arrays[0], targets=[target], shapes=shapes, others=arrays[1:], device=device)
    functions = program.metadata["device_functions"]
    assert max(each["block_size"] for each in functions) <= device.get("max_threads_per_block", 256)


def test_a_device_without_shared_memory_gets_schedules_without_it():
    for name in ("transpose", "matmul", "softmax"):
        source = KERNELS[name].source(2048, 2048)
        programs = [farm.compile(source, "sm_80", device={"shared_memory_per_block": each}) for each in (None, 0)]
        functions = [each.metadata["device_functions"][0] for each in programs]
        assert [each["shared_memory"] + each["dynamic_shared_memory"] > 0 for each in functions] == [True, False]


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float64])
def test_tiles_of_any_width_of_element(dtype):
    def work(x, y):
        return jnp.swapaxes(x, 1, 2), x.max(2), x.min(1), jnp.einsum("bij,bkj->bki", x, y)

    check(work, random(2, 70, 48, dtype=dtype), random(2, 19, 48, dtype=dtype), targets=["sim"])


@pytest.mark.parametrize(("gpu", "dtype"), [("gfx942", np.uint8), ("gfx1100", np.int8)])
def test_a_sum_of_8_bit_products_down_columns(gpu, dtype):
    x = random(4, 35, 32, dtype=dtype)
    check(lambda x, y: (x * y).sum((0, 1), dtype=dtype), x, x[::-1], targets=[gpu], emulate=True)


def test_a_donated_argument_is_not_overwritten_while_its_row_is_still_read(target):
    def work(x):
        return x - x.max(-1, keepdims=True)

    x = random(40, 700)
    program = farm.compile(jax.jit(work, donate_argnums=0).lower(x).as_text(), target)
    assert_same(program(x.copy(), donate=True), work(x))


@pytest.mark.parametrize("gpu", ["sm_80", "gfx942"])
def test_what_back_ends_get_wrong_or_widen(gpu):
    """A shift count past 32 bits, a load of an odd number of halves, and a bfloat that a loop carries."""

    def work(x, count, halves, start, places, updates):
        shifts = jax.lax.shift_left(x, count), jax.lax.shift_right_logical(x, count)
        return *shifts, jnp.broadcast_to(halves, (2, 5)), start.clip(-2, 2).at[places].add(updates)

    counts = np.array([1, 63, 64, 2**32, 2**32 + 1, -(2**63), 5], np.int64)
    scatter = np.ones(1, DTYPES["bf16"]), np.zeros(35, np.uint8), np.ones(35, DTYPES["bf16"])
    check(work, np.full(7, 12), counts, random(5, dtype=np.float16), *scatter, targets=[gpu], emulate=True)


def test_targets_whose_warps_differ_share_their_host_code():
    source = KERNELS["row_sum"].source(512, 256)
    programs = [farm.compile(source, target, tile_sizes=32) for target in ("sim", "sim64")]
    assert len({program.metadata["artifacts"]["host"] for program in programs}) == 1


def test_static_extents_whose_product_passes_32_bits_serve_an_empty_tensor():
    type_ = "tensor<?x65536x65536x?xf32>"
    body = f"%y = stablehlo.reverse %x, dims = [3] : {type_}\nreturn %y : {type_}"
    program = farm.compile(f"func.func @main(%x: {type_}) -> {type_} {{ {body} }}", "sim", unroll_factors=4)
    assert program(np.empty((0, 65536, 65536, 1), np.float32)).shape == (0, 65536, 65536, 1)
