"""Kernels that compile when they are called, and ones that are specialized beforehand."""

import sys

import numpy as np
import pytest

import farm
from tests.support import ADD, assert_same, function, numbered, one_op, tf_op
from tests.support.native import output_of

TRANSPOSE = one_op("tf.Transpose", ["tensor<*xf32>", "tensor<?xi32>"], "tensor<*xf32>")
SUM = one_op("tf.Sum", ["tensor<?x?xf32>", "tensor<i32>"], "tensor<?xf32>")


def test_a_second_process_compiles_nothing(tmp_path, home):
    farm.compile(ADD, "x86-64", jit=True).save(tmp_path / "add")
    script = (
        "import sys, psutil, farm; add = farm.load(sys.argv[1]); assert not add.variants\n"
        "print(add(1.0, 2.0), add.variants[0].target, add.variants[0].cached, bool(psutil.Process().children()))"
    )
    best = farm.compile(tf_op("Neg", arity=1), jit=True).target
    said = [output_of(sys.executable, "-c", script, tmp_path / "add").split() for _ in range(2)]
    assert said == [["3.0", best, "False", "True"], ["3.0", best, "True", "False"]]


def test_with_no_compiler_and_no_farm_the_error_says_so(tmp_path):
    farm.compile(ADD, jit=True).save(tmp_path)
    script = (
        "import sys, farm; sys.modules['pydantic'] = sys.modules['sqlalchemy'] = None\n"
        "try: farm.load(sys.argv[1])(1.0, 2.0)\n"
        "except farm.FarmUnavailable as error: print(error)"
    )
    assert "there is no compiler here" in output_of(sys.executable, "-c", script, tmp_path)


def test_axes_and_permutations_may_be_arguments(target):
    x, transpose, total = (
        numbered(2, 3, 4),
        farm.compile(TRANSPOSE, target, jit=True),
        farm.compile(SUM, target, jit=True),
    )
    for order in ([2, 0, 1], [1, 0, 2], [2, 0, 1]):
        assert_same(transpose(x, np.array(order, np.int32)), x.transpose(order))
    assert_same(transpose(x[0], np.array([1, 0], np.int32)), x[0].T)
    assert len(transpose.variants) == 3
    for axis in (0, 0, 1):
        assert_same(total(x[0], np.array(axis, np.int32)), x[0].sum(axis))


def test_variants_are_bounded_and_the_last_serves_every_shape():
    program = farm.compile(tf_op("Neg", arity=1), specialize="shapes", max_variants=3)
    for size in (5, 6, 7, 8, 9, 5):
        assert_same(program(numbered(size)), -numbered(size))
    shapes = [each.metadata["signature"]["arguments"][0]["shape"] for each in program.variants]
    assert sorted(shapes, key=str) == [None, [5], [6]]


def test_shapes_and_values_can_be_fixed_ahead_of_time(target):
    program, x = farm.compile(TRANSPOSE, target, argument_shapes="0=[2,?]", argument_values={1: [1, 0]}), numbered(2, 3)
    assert program.metadata["signature"]["arguments"] == [{"dtype": "float32", "shape": [2, None]}]
    assert_same(program(x), x.T)
    assert_same(program(x, [1, 0]), x.T)
    with pytest.raises(farm.ArgumentError, match=r"argument 1 is \[0, 1\], and the kernel was compiled for \[1, 0\]"):
        program(x, [0, 1])
    with pytest.raises(farm.ArgumentError):
        program(x.T)


def large_operands():
    """Their sum has 2,147,549,184 elements."""
    return (np.arange(65536) % 251).astype(np.int8)[:, None], (np.arange(32769) % 241).astype(np.int8)[None]


@pytest.mark.large
@pytest.mark.parametrize("option", ["index_64bit", "jit_i64_indexed_for_large_tensors"])
def test_an_output_past_32_bits_is_right_with_either_option(option):
    x, y = large_operands()
    total = farm.compile(tf_op("AddV2", "i8"), "sim", **{option: True})(x, y)
    assert total.shape == (65536, 32769)
    for row in range(0, 65536, 1024):
        assert np.array_equal(total[row : row + 1024], x[row : row + 1024] + y)


def test_an_output_past_32_bits_is_an_error_with_neither_option():
    with pytest.raises(farm.ArgumentError, match=r"2147549184 elements.*index_64bit"):
        farm.compile(tf_op("AddV2", "i8"), "sim")(*large_operands())


def test_only_a_call_that_is_too_large_gets_the_64_bit_variant():
    source = function(
        ["tensor<?xi8>"], ["tensor<1xi8>"], "%y0 = stablehlo.slice %x0 [1:2] : (tensor<?xi8>) -> tensor<1xi8>"
    )
    program = farm.compile(source, "sim", jit_i64_indexed_for_large_tensors=True)
    assert (program(numbered(3, dtype=np.int8)), program.variants) == (2, [])
    # Pages that are never touched take no memory.
    (large := np.zeros(2**31, np.int8))[1] = 9
    assert (program(large), program.variants[0].metadata["options"]["index_64bit"]) == (9, True)
