"""`TensorOp.dimension_numbers` takes its classes from private modules of jaxlib. This fails if they change."""

import pytest

import farm
from tests.support import assert_same, numbered, one_op

MATRIX = "tensor<3x3xf32>"


@pytest.mark.parametrize("dialect", ["stablehlo", "mhlo"])
def test_each_dialect_has_readable_dimension_numbers(dialect):
    numbers = f"#{dialect}.dot<lhs_contracting_dimensions = [0], rhs_contracting_dimensions = [1]>"
    source = one_op(f"{dialect}.dot_general", [MATRIX, MATRIX], MATRIX, f"dot_dimension_numbers = {numbers}")
    x = numbered(3, 3)
    assert_same(farm.compile(source)(x, x + 1), x.T @ (x + 1).T)
