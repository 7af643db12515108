"""Elementwise ops on ranked and unranked operands: broadcasting, its errors, and its fast path."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import farm
from tests.support import ADD, assert_same, function, numbered, one_op, tf_op

compiled = functools.cache(farm.compile)
ANY = "tensor<*xf32>"
SELECT = one_op("tf.SelectV2", ["tensor<*xi1>", ANY, ANY], ANY)


@settings(max_examples=300)
@given(mutually_broadcastable_shapes(num_shapes=3, max_dims=8, min_side=0, max_side=3))
def test_unranked_operands_broadcast_as_in_numpy(target, shapes):
    first, second, third = shapes.input_shapes
    condition, x, y = np.asarray(numbered(*first) % 2 == 0), numbered(*second), -numbered(*third)
    assert_same(compiled(SELECT, target, max_supported_rank=8)(condition, x, y), np.where(condition, x, y))


@settings(max_examples=20)
@given(mutually_broadcastable_shapes(num_shapes=2, max_dims=3, min_side=0, max_side=8), st.randoms(), st.booleans())
def test_any_mix_of_static_dynamic_and_unranked_types_does_too(target, shapes, random, twice):
    def some_type(shape):
        sizes = "".join(f"{random.choice([size, '?'])}x" for size in shape)
        return f"tensor<{sizes}f32>" if random.random() < 0.85 else ANY

    left, right, middle, result = map(some_type, (*shapes.input_shapes, shapes.result_shape, shapes.result_shape))
    source = function(
        [left, right],
        [result],
        f'%negated = "tf.Neg"(%x1) : ({right}) -> {right}',
        f'%sum = "tf.AddV2"(%x0, %negated) : ({left}, {right}) -> {middle}',
        f'%y0 = "tf.Mul"(%sum, %x{int(twice)}) : ({middle}, {right if twice else left}) -> {result}',
    )
    x, y = numbered(*shapes.input_shapes[0]), 3 * numbered(*shapes.input_shapes[1])
    assert_same(farm.compile(source, target)(x, y), (x - y) * (y if twice else x))


def test_a_result_that_is_only_a_broadcast_of_one_operand_is_written_out(target):
    source = function(
        [ANY, ANY],
        [ANY],
        '%yes = "tf.Const"() {value = dense<true> : tensor<i1>} : () -> tensor<i1>',
        f'%y0 = "tf.SelectV2"(%yes, %x0, %x1) : (tensor<i1>, {ANY}, {ANY}) -> {ANY}',
    )
    assert_same(farm.compile(source, target)(numbered(3), numbered(4, 1)), np.tile(numbered(3), (4, 1)))


def test_shapes_that_do_not_broadcast_are_both_named(target):
    with pytest.raises(farm.ArgumentError, match=r"tf.AddV2: the shapes \[2, 3\] and \[4\] do not broadcast"):
        compiled(ADD, target)(numbered(2, 3), numbered(4))


def test_dynamic_stablehlo_operands_must_be_equal_not_just_broadcastable(target):
    program = farm.compile(one_op("stablehlo.add", ["tensor<?xf32>"] * 2, "tensor<?xf32>"), target)
    with pytest.raises(farm.ArgumentError, match=r"stablehlo.add: the shapes \[3\] and \[1\] do not match"):
        program(numbered(3), numbered(1))


def test_an_op_that_does_not_broadcast_takes_only_equal_shapes_and_scalars(target):
    program = farm.compile(tf_op("ClipByValue", arity=3), target)
    assert program(numbered(4), 2.0, 3.0).tolist() == [2, 2, 3, 3]
    with pytest.raises(farm.ArgumentError, match=r"\[2, 2\] and \[2\] do not match"):
        program(numbered(2, 2), numbered(2), 3.0)


@pytest.mark.parametrize("shape", [(3,), (2, 5), (2, 4, 1), ()])
def test_an_argument_must_fit_its_type(shape, target):
    program = farm.compile(one_op("stablehlo.abs", ["tensor<?x4xf32>"], "tensor<?x4xf32>"), target)
    with pytest.raises(farm.ArgumentError) as caught:
        program(numbered(*shape))
    assert str(caught.value) == f"argument 0 has shape {list(shape)}, but the kernel takes tensor<?x4xf32>"


def test_the_rank_limit_applies_after_merging(target):
    x, y = numbered(1, 2, 3, 1, 2, 1), numbered(1, 1, 1, 2, 3)
    assert_same(farm.compile(ADD, target, max_supported_rank=3)(x, y), x + y)
    with pytest.raises(farm.ArgumentError, match=r"has rank 3 after merging.*max_supported_rank allows 2"):
        farm.compile(ADD, target, max_supported_rank=2)(x, y)


def test_unary_ops_and_equal_shapes_flatten_whatever_the_rank(target):
    x = numbered(*[2] * 10, *[1] * 54)
    assert_same(farm.compile(tf_op("Neg", arity=1), target, max_supported_rank=1)(x), -x)
    assert_same(farm.compile(ADD, target, max_supported_rank=1)(x, x), x + x)


def test_equal_shapes_and_scalars_take_the_fast_path_and_nothing_launches_for_nothing():
    program = compiled(ADD, "sim")
    fast, general = (each["name"] for each in program.metadata["device_functions"])
    for shapes, want in {
        ((3, 5), (3, 5)): [fast],
        ((), (3, 5)): [fast],
        ((3, 5), (1, 1, 1)): [fast],
        ((3, 5), (5,)): [general],
        ((0, 5), (5,)): [],
    }.items():
        program(*(numbered(*shape) for shape in shapes))
        assert [launch.function for launch in program.launches] == want


def test_too_many_elements_for_32_bit_indices_is_an_error_before_any_allocation():
    program = farm.compile(tf_op("AddV2", "i8"), "sim")
    with pytest.raises(farm.ArgumentError, match=r"2147549184 elements.*index_64bit"):
        program(np.zeros((65536, 1), np.int8), np.zeros((1, 32769), np.int8))
    with pytest.raises(farm.ArgumentError, match=r"2147483648 elements.*index_64bit"):
        program(np.empty(2**31, np.int8), np.int8(0))


def test_64_bit_indices_give_the_same_values():
    x, y = numbered(70, 1, 3), numbered(9, 1)
    assert_same(farm.compile(ADD, "sim", index_64bit=True)(x, y), x + y)
