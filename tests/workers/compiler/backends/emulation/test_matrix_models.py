"""The proof of each matrix instruction, in two steps.

Triton's matmul, which is known to be right on hardware, must be right under emulation's model of the instruction. Then
the table's row must agree with that model.
"""

import dataclasses
import functools
import itertools
import re
from pathlib import Path

import numpy as np
import pytest

import farm
from tests.workers.compiler.backends.emulation.launching import Emulated, by_triton
from tests.workers.compiler.backends.test_simulator_primitives import DTYPES
from workers.compiler.backends.emulation import amdgpu, matrix_models
from workers.compiler.backends.simulator.primitives import warp_multiply
from workers.spec.matrix_instructions import MATRIX_INSTRUCTIONS, Layout
from workers.spec.targets import TARGETS

GPUS = ["sm_75", "sm_80", "sm_89", "gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
ROWS = [(gpu, MATRIX_INSTRUCTIONS[name]) for gpu in GPUS for name in TARGETS[gpu].matrix_instructions]
CASES = {f"{gpu}:{row.operand}": (gpu, row) for gpu, row in ROWS}
SAMPLE = ["sm_80:f16", "gfx950:f16", "gfx1100:f16"]
OLD_TRITON = Path(__file__).parents[5] / ".venv/triton-3.2"
PTX_TYPES = {"i8": "s8", "i32": "s32", "f8E4M3FN": "e4m3", "f8E5M2": "e5m2"}
# K is no multiple of a step, so the last copies are partly masked, and it is enough steps to reuse every stage.
M, N, K = 64, 32, 336


def opcode_of(row, modifier=""):
    operand, sums = (PTX_TYPES.get(each, each) for each in (row.operand, row.accumulator))
    return f"mma.sync.aligned.m{row.m}n{row.n}k{row.k}.row.col{modifier}.{sums}.{operand}.{operand}.{sums}"


@pytest.fixture(scope="module")
def triton_matmul(tmp_path_factory):
    """Gives a function that returns Triton's matmul for a case. Each group of cases is compiled on first use."""

    @functools.cache
    def compiled(cases, **environment):
        return by_triton([f"matmul:{case}" for case in cases], tmp_path_factory.mktemp("triton"), **environment)

    def built(case):
        gpu = CASES[case][0]
        if gpu == "sm_75" and not OLD_TRITON.exists():
            pytest.skip("`make emulate` installs the Triton that this needs")
        group = SAMPLE if case in SAMPLE else [each for each in CASES if CASES[each][0] == gpu]
        environment = {"PYTHONPATH": str(OLD_TRITON)} if gpu == "sm_75" else {}
        return compiled(tuple(group), **environment)[f"matmul:{case}"]

    return built


def is_right(case, built):
    """Run the matmul on small integers, whose products and sums are exact in every type."""
    gpu, row = CASES[case]
    a, b = (np.random.default_rng(shape).integers(-7, 8, shape) for shape in ((M, K), (K, N)))
    operands = [each.astype("f4").astype(DTYPES[row.operand]) for each in (a, b)]
    out = np.zeros((M, N), DTYPES[row.accumulator])
    # Triton adds two pointers to scratch memory, which this kernel does not use.
    arguments = [*operands, out, np.int32(N), np.int32(K), np.int64(0), np.int64(0)]
    emulated = Emulated(built["code"], gpu, repeats_stores=True)
    emulated.launch("matmul", (M // 32, N // 32), built["threads"], *arguments, dynamic_shared=built["shared"])
    return np.array_equal(out, a @ b)


def test_the_cases_cover_every_row():
    assert {row for _, row in CASES.values()} == set(MATRIX_INSTRUCTIONS.values())


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[] if case in SAMPLE else pytest.mark.exhaustive) for case in CASES]
)
def test_tritons_matmul_is_right_under_the_model(case, triton_matmul):
    (gpu, row), built = CASES[case], triton_matmul(case)
    if gpu.startswith("gfx"):
        used = re.findall(r"call [^@\n]*@llvm\.amdgcn\.((?:mfma|wmma)[\w.]*?)(?:\.v\d\w+)*\(", built["code"])
        assert set(used) == {row.intrinsic}
    else:
        # Triton's integer sums saturate and ours wrap, which is no matter of layout.
        used = re.findall(r"mma\.sync\S+", built["code"])
        assert set(used) == {opcode_of(row, ".satfinite" if row.operand == "i8" else "")}
    assert is_right(case, built)


@pytest.mark.parametrize("matrix", ["lhs", "sums"])
def test_tritons_matmul_is_wrong_under_a_model_with_swapped_bits(matrix, triton_matmul, monkeypatch):
    def swapped(*arguments):
        model = matrix_models.amd_model(*arguments)
        fragments = getattr(model, matrix)
        places = tuple(fragments.places[lane & ~3 | lane >> 1 & 1 | lane << 1 & 2] for lane in range(64))
        return dataclasses.replace(model, **{matrix: dataclasses.replace(fragments, places=places)})

    monkeypatch.setattr(amdgpu, "amd_model", swapped)
    assert not is_right("gfx950:f16", triton_matmul("gfx950:f16"))


# This is a wait that leaves some groups pending. The middle of the pattern is their number.
WAITS = {
    "sm_80:f16": r"(cp\.async\.wait_group\s+)([1-9])(;)",
    "gfx950:f16": r"(tail call void @llvm\.amdgcn\.wait\.asyncmark\(i16 )([1-9])(\).*)",
}


@pytest.mark.parametrize("case", WAITS)
@pytest.mark.parametrize("is_removed", [True, False], ids=["removed", "one group short"])
def test_a_missing_wait_in_tritons_matmul_is_reported(case, is_removed, triton_matmul):
    built = triton_matmul(case)
    # Triton repeats some waits, so all of them are changed.
    code = re.sub(
        WAITS[case], lambda wait: "" if is_removed else f"{wait[1]}{int(wait[2]) + 1}{wait[3]}", built["code"]
    )
    with pytest.raises(farm.RunError, match="an asynchronous copy that has not been waited for"):
        is_right(case, built | {"code": code})


def model_of(gpu, row):
    is_amd = gpu.startswith("gfx")
    return matrix_models.amd_model(row.intrinsic, gpu) if is_amd else matrix_models.nvidia_model(opcode_of(row))


def agrees(gpu, row, model):
    """Say whether the model gives each lane the sums that the row promises, from the fragments that the row deals."""

    def dealt(matrix, fragments):
        return matrix[tuple(np.moveaxis(fragments.places, -1, 0))]

    def collected(held, fragments):
        matrix = np.zeros(fragments.shape, int)
        matrix[tuple(np.moveaxis(fragments.places, -1, 0))] = held
        # Lanes that must hold the same element may not.
        return matrix if np.array_equal(dealt(matrix, fragments), held) else 0 * matrix

    promised, random = warp_multiply(row), np.random.default_rng(0)
    a, b = random.integers(1, 2**20, (row.m, row.k)), random.integers(1, 2**20, (row.k, row.n))
    first, second = dealt(a, promised.lhs), dealt(b, promised.rhs)
    if gpu.startswith("gfx"):
        # AMD's rows describe the instruction with its operands swapped.
        first, second = second, first
    product = collected(first, model.lhs) @ collected(second, model.rhs)
    return np.array_equal(dealt(product, model.sums), dealt(a @ b, promised.sums))


@pytest.mark.parametrize("case", CASES)
def test_a_row_agrees_with_the_model(case):
    gpu, row = CASES[case]
    model = model_of(gpu, row)
    assert (model.lhs.type, model.rhs.type, model.sums.type) == (row.operand, row.operand, row.accumulator)
    assert agrees(gpu, row, model)


@pytest.mark.parametrize("case", ["sm_80:f16", "gfx90a:f64", "gfx1100:f16"])
@pytest.mark.parametrize("matrix", ["lhs", "rhs", "sums"])
def test_a_row_with_two_bits_swapped_does_not_agree(case, matrix):
    gpu, row = CASES[case]
    layout, model = getattr(row, matrix), model_of(gpu, row)
    bits, count = (*layout.element_bits, *layout.lane_bits), len(layout.element_bits)
    for at, (one, other) in enumerate(itertools.pairwise(bits)):
        swapped = (*bits[:at], other, one, *bits[at + 2 :])
        assert not agrees(gpu, dataclasses.replace(row, **{matrix: Layout(swapped[:count], swapped[count:])}), model)
