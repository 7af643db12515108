"""Results that a quick lowering gets wrong: a dot's algorithm, a complex bitcast, and arith's undefined cases."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import farm
from tests.support import assert_same, function, one_op
from tests.workers.compiler.xla import random


def dot(number, types, precision=None, accumulation="f32", operations=1):
    algorithm = (
        f"algorithm = <lhs_precision_type = {precision}, rhs_precision_type = {precision}, "
        f"accumulation_type = {accumulation}, lhs_component_count = 1, rhs_component_count = 1, "
        f"num_primitive_operations = {operations}, allow_imprecise_accumulation = false>"
    )
    return f"%y{number} = stablehlo.dot_general %x0, %x1, contracting_dims = [1] x [0], {algorithm} : {types}"


def rounded(x, bits):
    """Round to this many bits of mantissa."""
    fraction, exponent = np.frexp(np.float64(x))
    return np.ldexp(np.round(np.ldexp(fraction, bits + 1)), exponent - bits - 1)


def test_a_dot_rounds_and_splits_its_operands_as_its_algorithm_says(target):
    def in_parts(bits, count, highest):
        parts = [[], []]
        for own, operand in zip(parts, (x, y), strict=True):
            for _ in range(count):
                own.append(rounded(operand - sum(own), bits))
        pairs = itertools.product(range(count), repeat=2)
        return sum(parts[0][i] @ parts[1][j] for i, j in pairs if i + j <= highest)

    x, y = random(5, 3), random(3, 6)
    eight = [np.float64(each.astype(ml_dtypes.float8_e5m2)) for each in (x, y)]
    cases = {
        ("bf16", "f32", 1): in_parts(7, 1, 0),
        ("bf16", "f32", 3): in_parts(7, 2, 1),
        ("bf16", "f32", 6): in_parts(7, 3, 2),
        ("tf32", "f32", 1): in_parts(10, 1, 0),
        ("f16", "f16", 1): rounded(in_parts(10, 1, 0), 10),
        ("f8E5M2", "f32", 1): eight[0] @ eight[1],
        ("f64", "f64", 1): np.float64(x) @ y,
    }
    left, right, result = "tensor<5x3xf32>", "tensor<3x6xf32>", "tensor<5x6xf32>"
    lines = [dot(number, f"({left}, {right}) -> {result}", *case) for number, case in enumerate(cases)]
    program = farm.compile(function([left, right], [result] * len(cases), *lines), target)
    for (case, want), got in zip(cases.items(), program(x, y), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=5e-7, err_msg=str(case))
    assert_same(program(x, y)[-1], np.float32(cases["f64", "f64", 1]))

    x[:2], y[0] = [[np.inf, 0, 0], [np.finfo(np.float32).max, 0, 0]], 0.5
    for split in program(x, y)[1:3]:
        np.testing.assert_allclose(split[:2, 0], x[:2, 0] / 2, rtol=1e-4)


def test_an_algorithm_on_other_than_floats_is_refused_by_name():
    z = "tensor<2x2xcomplex<f32>>"
    with pytest.raises(farm.CompileError, match=r"algorithm BF16_BF16_F32_X3, which is not supported on complex<f32>"):
        farm.compile(function([z, z], [z], dot(0, f"({z}, {z}) -> {z}", "bf16", operations=3)), "host")


def test_a_narrower_result_rounds_no_operand_of_a_dot_or_a_convolution():
    wide, narrow = "tensor<1x2xf64>", "tensor<1x1xf32>"
    types, highest = f"({wide}, {wide}) -> {narrow}", "#stablehlo<precision HIGHEST>"
    source = function(
        [wide, wide],
        [narrow, narrow],
        f"%y0 = stablehlo.dot_general %x0, %x1, contracting_dims = [1] x [1], precision = [HIGHEST, HIGHEST] : {types}",
        "%y1 = stablehlo.convolution(%x0, %x1) dim_numbers = [b, f]x[o, i]->[b, f], window = {}",
        f"  {{batch_group_count = 1, feature_group_count = 1, precision_config = [{highest}, {highest}]}} : {types}",
    )
    results = farm.compile(source, "host")(np.array([[1 + 2**-30, -1]]), np.ones((1, 2)))
    assert [each.item() for each in results] == [2**-30] * 2


def test_a_bitcast_of_complex_numbers_keeps_every_bit(target):
    wide, narrow = "tensor<?xcomplex<f64>>", "tensor<?x2xcomplex<f32>>"
    casts = [(0, wide, wide), (0, wide, narrow), (1, narrow, narrow), (1, narrow, wide)]
    lines = [f"%y{at} = stablehlo.bitcast_convert %x{x} : ({a}) -> {b}" for at, (x, a, b) in enumerate(casts)]
    program = farm.compile(function([wide, narrow], [each[2] for each in casts], *lines), target)
    words = random(9, 4, dtype=np.uint32, below=2**32)
    words[0] = 0x7F800001, 0x7FF00000, 1, 0x80000000
    for result in program(words.view(np.complex128)[:, 0], words.view(np.complex64)):
        assert result.tobytes() == words.tobytes()


def by_xla_rules(name, x, y, bits):
    """The value of an arith op on two integers, with what XLA gives where arith gives nothing."""
    if name.endswith("ui"):
        x, y = x % 2**bits, y % 2**bits
    if name.startswith("sh"):
        count = min(y % 2**bits, bits)
        value = x << count if name == "shli" else x >> count
    elif y == 0:
        value = x if name.startswith("rem") else -1
    else:
        toward_zero = abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)
        value = {"div": toward_zero, "rem": x - toward_zero * y, "ceildiv": -(-x // y), "floordiv": x // y}[name[:-2]]
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


UNDEFINED = ["divsi", "divui", "remsi", "remui", "ceildivsi", "ceildivui", "floordivsi", "shli", "shrsi", "shrui"]


def edge_cases(bits):
    numbers = [0, 1, -1, 2, -7, bits - 1, bits, 2 ** (bits - 1) - 1, -(2 ** (bits - 1))]
    pairs = list(itertools.product(numbers, repeat=2))
    want = [[by_xla_rules(name, *pair, bits) for pair in pairs] for name in UNDEFINED]
    return *np.array(pairs, f"int{bits}").T.copy(), want


def test_arith_gives_xlas_values_where_it_leaves_them_undefined(target):
    type_ = "tensor<?xi32>"
    lines = [f"%y{at} = arith.{name} %x0, %x1 : {type_}" for at, name in enumerate(UNDEFINED)]
    lines.append(f"%y{len(lines)} = linalg.div ins(%x0, %x1 : {type_}, {type_}) outs(%x0 : {type_}) -> {type_}")
    x, y, want = edge_cases(32)
    got = farm.compile(function([type_] * 2, [type_] * len(lines), *lines), target)(x, y)
    assert [each.tolist() for each in got] == [*want, want[0]]

    floats = np.tile(np.float16([np.nan, np.inf, -np.inf, 300, -300, -0.5, 127.9]), 10)
    for name, result, low, high in (("fptosi", "i8", -128, 127), ("fptoui", "i32", 0, 2**32 - 1)):
        got = farm.compile(one_op(f"arith.{name}", ["tensor<70xf16>"], f"tensor<70x{result}>"), target)(floats)
        assert_same(got, np.nan_to_num(np.float64(floats)).clip(low, high).astype(np.int64).astype(got.dtype))


@pytest.mark.parametrize("gpu", ["sim", "sm_80", "gfx942"])
def test_so_does_the_arithmetic_of_a_user_kernel(gpu):
    row, table = "memref<81xi64>", f"memref<{len(UNDEFINED)}x81xi64>"
    lines = "".join(
        f"""%r{at} = arith.{name} %a, %b : index  %w{at} = arith.index_cast %r{at} : index to i64
        %n{at} = arith.constant {at} : index  memref.store %w{at}, %out[%n{at}, %i] : {table}
        """
        for at, name in enumerate(UNDEFINED)
    )
    source = f"""module attributes {{gpu.container_module}} {{
      gpu.module @kernels {{ gpu.func @all(%x: {row}, %y: {row}, %out: {table}) kernel {{
        %i = gpu.thread_id x
        %p = memref.load %x[%i] : {row}  %a = arith.index_cast %p : i64 to index
        %q = memref.load %y[%i] : {row}  %b = arith.index_cast %q : i64 to index
        {lines} gpu.return }} }}
      func.func @main(%x: {row}, %y: {row}, %out: {table}) {{
        %one = arith.constant 1 : index  %all = arith.constant 81 : index
        gpu.launch_func @kernels::@all blocks in (%one, %one, %one) threads in (%all, %one, %one)
          args(%x : {row}, %y : {row}, %out : {table})
        return }} }}"""
    x, y, want = edge_cases(64)
    assert farm.compile(source, gpu, emulate=True)(x, y, np.zeros_like(want)).tolist() == want
