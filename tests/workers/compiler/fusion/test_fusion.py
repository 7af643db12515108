"""Which ops share a kernel, and where a kernel that would be too large is cut."""

import numpy as np
import pytest

import farm
from tests.support import assert_same, chain, function, numbered

VECTOR = "tensor<?xf32>"


def test_a_value_with_several_users_does_not_split_the_kernel():
    lines = [f"%v0 = stablehlo.abs %x0 : {VECTOR}"]
    for step in range(100):
        lines.append(f"%n{step} = stablehlo.negate %v{step} : {VECTOR}")
        lines.append(f"%v{step + 1} = stablehlo.maximum %v{step}, %n{step} : {VECTOR}")
    lines += [f"%y0 = stablehlo.add %v100, %v50 : {VECTOR}", f"%y1 = stablehlo.negate %v100 : {VECTOR}"]
    program = farm.compile(function([VECTOR], [VECTOR] * 2, *lines), "sim")
    doubled, negated = program(-numbered(5))
    assert (doubled.tolist(), negated.tolist(), len(program.launches)) == ([2, 4, 6, 8, 10], [-1, -2, -3, -4, -5], 1)


def test_a_program_of_any_length_compiles(target):
    program = farm.compile(chain(10_001, "stablehlo.negate"), target)
    assert_same(program(numbered(1000)), -numbered(1000))


@pytest.mark.parametrize(("type_", "target"), [("tensor<7xf32>", "host"), (VECTOR, "host"), ("tensor<*xf32>", "sim")])
def test_many_inputs_are_split_between_kernels_of_at_most_64_arguments(type_, target):
    names = ["%x0", *(f"%v{number}" for number in range(1, 149)), "%y0"]
    lines = [
        f'{names[at]} = "tf.AddV2"({names[at - 1]}, %x{at}) : ({type_}, {type_}) -> {type_}' for at in range(1, 150)
    ]
    program = farm.compile(function([type_] * 150, [type_], *lines), target)
    assert_same(program(*(numbered(7) * number for number in range(150))), numbered(7) * sum(range(150)))


def test_many_results_are_split_between_kernels(target):
    lines = [f"%y{at} = stablehlo.add %x0, {f'%y{at - 1}' if at else '%x0'} : {VECTOR}" for at in range(100)]
    results = farm.compile(function([VECTOR], [VECTOR] * 100, *lines), target)(numbered(3))
    assert_same(np.stack(results), (numbered(100, 1) + 1) * numbered(3))


def test_each_result_is_a_buffer_of_its_own(target):
    source = f"""func.func @main(%x: {VECTOR}) -> ({VECTOR}, {VECTOR}, {VECTOR}) {{
      %y = stablehlo.negate %x : {VECTOR}
      return %x, %y, %y : {VECTOR}, {VECTOR}, {VECTOR}
    }}"""
    x = numbered(9)
    same, first, second = farm.compile(source, target)(x)
    assert_same(np.stack([same, -first, -second]), np.stack([x] * 3))
    assert not np.shares_memory(same, x)
    assert not np.shares_memory(first, second)
