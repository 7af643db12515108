"""Sources in the linalg dialect, on tensors."""

import numpy as np
import pytest

import farm
from tests.support import assert_close, assert_same, function, numbered

MATRIX = "tensor<?x?xf32>"
EMPTY_LIKE_X0 = [
    "%c0 = arith.constant 0 : index",
    "%c1 = arith.constant 1 : index",
    f"%rows = tensor.dim %x0, %c0 : {MATRIX}",
    f"%columns = tensor.dim %x0, %c1 : {MATRIX}",
    f"%empty = tensor.empty(%rows, %columns) : {MATRIX}",
]


def maps(*subscripts, iterators='"parallel", "parallel"'):
    listed = ", ".join(f"affine_map<(i, j) -> ({each})>" for each in subscripts)
    return f"{{indexing_maps = [{listed}], iterator_types = [{iterators}]}}"


GENERIC = function(
    [MATRIX, "tensor<?xf32>", "f32"],
    [MATRIX],
    *EMPTY_LIKE_X0,
    "%half = arith.constant 0.5 : f32",
    f"%y0 = linalg.generic {maps('i, j', 'j', 'i, j')}",
    f"  ins(%x0, %x1 : {MATRIX}, tensor<?xf32>) outs(%empty : {MATRIX}) {{",
    "^bb0(%a: f32, %b: f32, %out: f32):",
    "  %row = linalg.index 0 : index",
    "  %last = arith.subi %rows, %c1 : index",
    "  %is_last = arith.cmpi eq, %row, %last : index",
    "  %scale = arith.select %is_last, %half, %x2 : f32",
    "  %value = math.fma %a, %scale, %b : f32",
    "  linalg.yield %value : f32",
    f"}} -> {MATRIX}",
)


def test_a_generic_with_a_broadcast_an_index_and_captured_values(target):
    x, bias = numbered(3, 5), numbered(5)
    assert_same(farm.compile(GENERIC, target)(x, bias, 2.0), x * np.float32([[2], [2], [0.5]]) + bias)


def test_operands_that_disagree_with_the_loops_are_refused(target):
    with pytest.raises(farm.ArgumentError, match=r"linalg.generic: the shapes \[3, 5\], \[4\]"):
        farm.compile(GENERIC, target)(numbered(3, 5), numbered(4), 2.0)


def test_named_ops_fuse_into_one_kernel():
    source = function(
        [MATRIX, MATRIX, "tensor<?xf32>"],
        [MATRIX],
        *EMPTY_LIKE_X0,
        "%three = arith.constant 3.0 : f32",
        f"%filled = linalg.fill ins(%three : f32) outs(%empty : {MATRIX}) -> {MATRIX}",
        f"%turned = linalg.transpose ins(%x1 : {MATRIX}) outs(%empty : {MATRIX}) permutation = [1, 0]",
        f"%wide = linalg.broadcast ins(%x2 : tensor<?xf32>) outs(%empty : {MATRIX}) dimensions = [1]",
        f"%a = linalg.add ins(%x0, %turned : {MATRIX}, {MATRIX}) outs(%empty : {MATRIX}) -> {MATRIX}",
        f"%b = linalg.map {{ arith.mulf }} ins(%a, %wide : {MATRIX}, {MATRIX}) outs(%empty : {MATRIX})",
        f"%c = linalg.elementwise kind=#linalg.elementwise_kind<div> ins(%b, %filled : {MATRIX}, {MATRIX})",
        f"  outs(%empty : {MATRIX}) -> {MATRIX}",
        f"%y0 = math.sqrt %c : {MATRIX}",
    )
    x, y, z = numbered(2, 5), numbered(5, 2), numbered(2)
    program = farm.compile(source, "sim")
    assert_close(program(x, y, z), np.sqrt((x + y.T) * z[:, None] / 3))
    assert len(program.launches) == 1


def test_several_outputs_and_one_that_is_read(target):
    grid, turned = "tensor<2x3xi32>", "tensor<3x2xi1>"
    source = function(
        [grid, grid],
        [grid, turned],
        f"%empty = tensor.empty() : {turned}",
        f"%y0, %y1 = linalg.generic {maps('i, j', 'i, j', 'j, i')}",
        f"  ins(%x0 : {grid}) outs(%x1, %empty : {grid}, {turned}) {{",
        "^bb0(%a: i32, %b: i32, %unset: i1):",
        "  %quotient = arith.floordivsi %b, %a : i32",
        "  %odd = arith.trunci %a : i32 to i1",
        "  linalg.yield %quotient, %odd : i32, i1",
        f"}} -> ({grid}, {turned})",
    )
    x, start = numbered(2, 3, dtype=np.int32), np.full((2, 3), -7, np.int32)
    quotient, odd = farm.compile(source, target)(x, start)
    assert_same(quotient, -7 // x)
    assert_same(odd, (x % 2 == 1).T)
    assert (start == -7).all()


def test_collapse_and_expand(target):
    source = function(
        ["tensor<?x6xf32>"],
        ["tensor<?x3xf32>"],
        "%flat = tensor.collapse_shape %x0 [[0, 1]] : tensor<?x6xf32> into tensor<?xf32>",
        "%c0 = arith.constant 0 : index",
        "%c3 = arith.constant 3 : index",
        "%count = tensor.dim %flat, %c0 : tensor<?xf32>",
        "%rows = arith.divui %count, %c3 : index",
        "%back = tensor.expand_shape %flat [[0, 1]] output_shape [%rows, 3] : tensor<?xf32> into tensor<?x3xf32>",
        "%y0 = arith.negf %back : tensor<?x3xf32>",
    )
    assert_same(farm.compile(source, target)(numbered(2, 6)), -numbered(4, 3))


def test_a_reduction_is_not_run_as_a_race():
    attributes = maps("i, j", "i", iterators='"parallel", "reduction"')
    source = function(
        [MATRIX, "tensor<?xf32>"],
        ["tensor<?xf32>"],
        f"%y0 = linalg.generic {attributes} ins(%x0 : {MATRIX}) outs(%x1 : tensor<?xf32>) {{",
        "^bb0(%a: f32, %b: f32):",
        "  linalg.yield %a : f32",
        "} -> tensor<?xf32>",
    )
    assert farm.compile(source, "sim")(numbered(2, 500), numbered(2)).tolist() == [500, 1000]


def test_named_matmuls_convolutions_and_reductions(target):
    image, taps, row = "tensor<1x?x1xf32>", "tensor<3x1x1xf32>", "tensor<?xf32>"
    source = function(
        [MATRIX, MATRIX, MATRIX, row, image, taps, image],
        [MATRIX, row, image],
        f"%y0 = linalg.matmul ins(%x0, %x1 : {MATRIX}, {MATRIX}) outs(%x2 : {MATRIX}) -> {MATRIX}",
        f"%y1 = linalg.reduce {{ arith.maximumf }} ins(%x0 : {MATRIX}) outs(%x3 : {row}) dimensions = [1]",
        "%y2 = linalg.conv_1d_nwc_wcf {strides = dense<2> : tensor<1xi64>}",
        f"  ins(%x4, %x5 : {image}, {taps}) outs(%x6 : {image}) -> {image}",
    )
    a, b, c, floor, signal = (
        numbered(2, 300) % 5,
        numbered(300, 4) % 3,
        numbered(2, 4),
        np.float32([9, 0]),
        numbered(1, 7, 1),
    )
    program = farm.compile(source, target)
    results = program(a, b, c, floor, signal, numbered(3, 1, 1), numbered(1, 3, 1))
    assert [each.ravel().tolist() for each in results] == [(a @ b + c).ravel().tolist(), [9, 4], [15, 28, 41]]
    with pytest.raises(farm.ArgumentError, match="do not suit the op's loops"):
        program(a, b, c, floor, signal, numbered(3, 1, 1), numbered(1, 4, 1))


def test_a_reduction_that_is_not_a_plain_accumulation_keeps_its_order(target):
    source = function(
        [MATRIX, "tensor<?xf32>", "f32"],
        ["tensor<?xf32>"],
        f"""%y0 = linalg.generic {maps("i, j", "i", iterators='"parallel", "reduction"')}""",
        f"  ins(%x0 : {MATRIX}) outs(%x1 : tensor<?xf32>) {{",
        "^bb0(%digit: f32, %so_far: f32):",
        "  %shifted = arith.mulf %so_far, %x2 : f32",
        "  %next = arith.addf %shifted, %digit : f32",
        "  linalg.yield %next : f32",
        "} -> tensor<?xf32>",
    )
    assert farm.compile(source, target)(numbered(2, 3), np.float32([0, 9]), 10.0).tolist() == [123, 9456]
