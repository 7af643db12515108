"""The elementwise ops, constants, shapes and tuples of StableHLO, MHLO and CHLO."""

import numpy as np
import pytest
from scipy import special

import farm
from tests.support import DTYPES, assert_close, assert_same, function, numbered, one_op

C64 = "complex<f32>"
TOTAL_ORDER = (
    "comparison_direction = #stablehlo<comparison_direction LT>, compare_type = #stablehlo<comparison_type TOTALORDER>"
)


@pytest.mark.parametrize(
    ("op", "element", "inputs", "result", "want", "attributes"),
    [
        ("stablehlo.add", "i1", ([1, 1, 0], [1, 0, 0]), "i1", [1, 1, 0], ""),
        ("stablehlo.divide", "ui8", ([200, 1], [3, 0]), "ui8", [66, 255], ""),
        ("stablehlo.maximum", "ui32", ([2**31, 1], [1, 2]), "ui32", [2**31, 2], ""),
        ("stablehlo.maximum", C64, ([1 + 1j, 1 + 3j], [1 + 2j, 0]), C64, [1 + 2j, 1 + 3j], ""),
        ("stablehlo.power", "ui8", ([3, 2], [200, 7]), "ui8", [3**200 % 256, 128], ""),
        ("stablehlo.shift_left", "i8", ([1, 1], [7, 8]), "i8", [-128, 0], ""),
        ("stablehlo.popcnt", "i16", ([-1, 5],), "i16", [16, 2], ""),
        ("stablehlo.count_leading_zeros", "ui8", ([0, 1, 128],), "ui8", [8, 7, 0], ""),
        ("stablehlo.round_nearest_afz", "f16", ([0.5, -2.5],), "f16", [1, -3], ""),
        ("stablehlo.cbrt", "f64", ([-8, 27],), "f64", [-2, 3], ""),
        ("stablehlo.cbrt", C64, ([8j],), C64, [3**0.5 + 1j], ""),
        ("stablehlo.clamp", "i32", ([0, 0], [-5, 9], [3, 3]), "i32", [0, 3], ""),
        ("stablehlo.bitcast_convert", "f32", ([-1.0],), "ui32", [0xBF800000], ""),
        ("stablehlo.compare", "f32", ([-0.0, np.inf], [0.0, np.nan]), "i1", [1, 1], TOTAL_ORDER),
        (
            "stablehlo.reduce_precision",
            "f32",
            ([1.26],),
            "f32",
            [1.25],
            "exponent_bits = 8 : i32, mantissa_bits = 2 : i32",
        ),
        ("mhlo.compare", "ui8", ([200], [100]), "i1", [1], "comparison_direction = #mhlo<comparison_direction GT>"),
        ("mhlo.erf", "f32", ([0.5],), "f32", [special.erf(0.5)], ""),
        ("mhlo.copy", "f32", ([0.5],), "f32", [0.5], ""),
        ("chlo.erf_inv", "f32", ([0.5],), "f32", [special.erfinv(0.5)], ""),
        ("chlo.bessel_i1e", "f64", ([0.5, 9],), "f64", special.i1e([0.5, 9]), ""),
        ("chlo.is_neg_inf", "bf16", ([-np.inf, np.inf],), "i1", [1, 0], ""),
        ("chlo.constant_like", "f32", ([5, 6],), "f32", [2, 2], "value = 2.0 : f32"),
        ("chlo.constant_like", "f32", ([5],), "ui8", [200], "value = 200 : ui8"),
        ("chlo.constant_like", C64, ([5],), C64, [1 - 2j], "value = #complex.number<:f32 1.0, -2.0> : complex<f32>"),
        ("chlo.broadcast_zeta", "f64", ([2], [1]), "f64", [np.pi**2 / 6], ""),
        (
            "chlo.broadcast_compare",
            "i8",
            ([-1], [1]),
            "i1",
            [1],
            "comparison_direction = #chlo<comparison_direction LT>",
        ),
    ],
)
def test_an_op_follows_the_specification(op, element, inputs, result, want, attributes, target):
    source = one_op(op, [f"tensor<?x{element}>"] * len(inputs), f"tensor<?x{result}>", attributes)
    got = farm.compile(source, target)(*(np.array(each, DTYPES[element]) for each in inputs))
    assert_close(got, np.array(want, DTYPES[result]))


def test_chlo_takes_unranked_tensors(target):
    anything = "tensor<*xf32>"
    source = function(
        [anything] * 2,
        [anything],
        f"%sum = chlo.broadcast_add %x0, %x1 : ({anything}, {anything}) -> {anything}",
        f"%y0 = chlo.atan %sum : {anything} -> {anything}",
    )
    x, y = numbered(2, 1, 3), numbered(4, 1)
    assert_close(farm.compile(source, target)(x, y), np.arctan(x + y))


def test_chlo_places_an_operand_by_broadcast_dimensions(target):
    matrix = "tensor<?x?xf32>"
    source = one_op(
        "chlo.broadcast_subtract", [matrix, "tensor<?xf32>"], matrix, "broadcast_dimensions = array<i64: 0>"
    )
    assert_same(farm.compile(source, target)(numbered(3, 3), numbered(3)), numbered(3, 3) - numbered(3, 1))


def test_static_broadcasts_reshapes_transposes_and_iotas(target):
    source = function(
        ["tensor<8xf32>", "tensor<24xf32>"],
        ["tensor<8x3xf32>"],
        "%row = stablehlo.broadcast_in_dim %x0, dims = [1] : (tensor<8xf32>) -> tensor<3x8xf32>",
        "%negated = stablehlo.negate %x1 : tensor<24xf32>",
        "%grid = stablehlo.reshape %negated : (tensor<24xf32>) -> tensor<3x8xf32>",
        "%count = stablehlo.iota dim = 0 : tensor<3x8xf32>",
        "%product = stablehlo.multiply %row, %count : tensor<3x8xf32>",
        "%sum = stablehlo.add %product, %grid : tensor<3x8xf32>",
        "%y0 = stablehlo.transpose %sum, dims = [1, 0] : (tensor<3x8xf32>) -> tensor<8x3xf32>",
    )
    want = numbered(8) * (numbered(3, 1) - 1) - numbered(3, 8)
    assert_same(farm.compile(source, target)(numbered(8), numbered(24)), want.T)


@pytest.mark.parametrize(
    ("literal", "element", "want"),
    [
        ("[true, false]", "i1", [True, False]),
        # MLIR prints over 100 elements in hexadecimal.
        (str([True, False, False] * 41).lower(), "i1", [True, False, False] * 41),
        (f'"0x{"00FF01" * 41}"', "i1", [False, True, True] * 41),
        ("[(1.0, 2.0), (3.0, -4.0)]", C64, [1 + 2j, 3 - 4j]),
        ("(0.0, 1.0)", C64, [1j, 1j]),
        ("18446744073709551615", "ui64", [2**64 - 1] * 2),
        ("0xFF80", "bf16", [-np.inf] * 2),
        (str(list(range(300))), "ui16", range(300)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_constants_reach_the_device(literal, element, want, target):
    type_ = f"tensor<{len(want)}x{element}>"
    source = function([], [type_], f"%y0 = stablehlo.constant dense<{literal}> : {type_}")
    assert_same(farm.compile(source, target)(), np.array(want, DTYPES[element]))


def test_a_resource_is_read_afresh_for_each_source():
    def holding(data):
        body = function([], ["tensor<2xi8>"], "%y0 = stablehlo.constant dense_resource<w> : tensor<2xi8>")
        return body + f'{{-# dialect_resources: {{ builtin: {{ w: "0x01000000{data}" }} }} #-}}'

    first, second, again = (farm.compile(text) for text in (holding("0102"), holding("0304"), holding("0102") + "\n"))
    assert (first().tolist(), second().tolist(), again.key) == ([1, 2], [3, 4], first.key)


JAX_EXPORT = """
func.func public @main(%arg0: tensor<?x4xf32>, %arg1: tensor<4xf32>) -> tensor<?x4xf32> {
  %two = stablehlo.constant dense<2> : tensor<i32>
  %rows = stablehlo.get_dimension_size %arg0, dim = 0 : (tensor<?x4xf32>) -> tensor<i32>
  %enough = stablehlo.compare GE, %rows, %two, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
  stablehlo.custom_call @shape_assertion(%enough, %rows)
      {error_message = "Expected b >= 2, 100% of the time. Got {0}", has_side_effect = true}
      : (tensor<i1>, tensor<i32>) -> ()
  %0 = call @wrapped(%rows, %arg0, %arg1) : (tensor<i32>, tensor<?x4xf32>, tensor<4xf32>) -> tensor<?x4xf32>
  return %0 : tensor<?x4xf32>
}
func.func private @wrapped(%b: tensor<i32>, %x: tensor<?x4xf32>, %w: tensor<4xf32>) -> tensor<?x4xf32> {
  %four = stablehlo.constant dense<4> : tensor<1xi32>
  %0 = stablehlo.reshape %b : (tensor<i32>) -> tensor<1xi32>
  %shape = stablehlo.concatenate %0, %four, dim = 0 : (tensor<1xi32>, tensor<1xi32>) -> tensor<2xi32>
  %1 = stablehlo.broadcast_in_dim %w, dims = [1] : (tensor<4xf32>) -> tensor<1x4xf32>
  %2 = stablehlo.dynamic_broadcast_in_dim %1, %shape, dims = [0, 1]
      : (tensor<1x4xf32>, tensor<2xi32>) -> tensor<?x4xf32>
  %3 = stablehlo.convert %b : (tensor<i32>) -> tensor<f32>
  %4 = stablehlo.dynamic_broadcast_in_dim %3, %shape, dims = [] : (tensor<f32>, tensor<2xi32>) -> tensor<?x4xf32>
  %5 = stablehlo.multiply %x, %2 : tensor<?x4xf32>
  %6 = stablehlo.divide %5, %4 : tensor<?x4xf32>
  return %6 : tensor<?x4xf32>
}
"""


def test_a_shape_polymorphic_export_is_one_launch_with_its_assertions(target):
    program = farm.compile(JAX_EXPORT, target)
    assert_same(program(numbered(300, 4), numbered(4)), numbered(300, 4) * numbered(4) / 300)
    assert len(program.launches) == (target == "sim")
    with pytest.raises(farm.ArgumentError, match=r"Expected b >= 2, 100% of the time\. Got 1"):
        program(numbered(1, 4), numbered(4))


def test_computed_sizes_stay_on_the_host_and_are_checked():
    source = function(
        ["tensor<?xf32>"],
        ["tensor<?x2xf32>", "tensor<?xi32>"],
        "%two = stablehlo.constant dense<2> : tensor<1xi32>",
        "%n = stablehlo.get_dimension_size %x0, dim = 0 : (tensor<?xf32>) -> tensor<i32>",
        "%length = stablehlo.reshape %n : (tensor<i32>) -> tensor<1xi32>",
        "%half = stablehlo.divide %length, %two : tensor<1xi32>",
        "%shape = stablehlo.concatenate %half, %two, dim = 0 : (tensor<1xi32>, tensor<1xi32>) -> tensor<2xi32>",
        "%y0 = stablehlo.dynamic_reshape %x0, %shape : (tensor<?xf32>, tensor<2xi32>) -> tensor<?x2xf32>",
        "%fewer = stablehlo.subtract %half, %two : tensor<1xi32>",
        "%y1 = stablehlo.dynamic_iota %fewer, dim = 0 : (tensor<1xi32>) -> tensor<?xi32>",
    )
    program = farm.compile(source, "sim")
    pairs, counted = program(numbered(10))
    assert_same(pairs, numbered(5, 2))
    assert (counted.tolist(), len(program.launches)) == ([0, 1, 2], 1)
    with pytest.raises(farm.ArgumentError, match=r"\[7\] cannot be reshaped to \[3, 2\]"):
        program(numbered(7))
    with pytest.raises(farm.ArgumentError, match=r"\[-1\] has a negative size"):
        program(numbered(2))


def test_a_dynamic_broadcast_decides_at_run_time_whether_to_expand(target):
    vector = "tensor<?xf32>"
    source = function(
        [vector, vector],
        [vector],
        f"%shape = shape.shape_of %x1 : {vector} -> tensor<1xindex>",
        '%y0 = "mhlo.dynamic_broadcast_in_dim"(%x0, %shape) {broadcast_dimensions = dense<0> : tensor<1xi64>}',
        f"  : ({vector}, tensor<1xindex>) -> {vector}",
    )
    program = farm.compile(source, target)
    assert program(numbered(1), numbered(9)).tolist() == [1] * 9
    assert_same(program(numbered(9), numbered(9)), numbered(9))
    with pytest.raises(farm.ArgumentError, match=r"\[9\] does not broadcast to \[1\]"):
        program(numbered(9), numbered(1))


def test_tuples_are_flattened():
    pair = "tuple<tensor<f32>, tensor<i32>>"
    source = function(
        [pair],
        ["tuple<tensor<i32>, tensor<f32>>"],
        f"%a = stablehlo.get_tuple_element %x0[0] : ({pair}) -> tensor<f32>",
        f"%b = stablehlo.get_tuple_element %x0[1] : ({pair}) -> tensor<i32>",
        "%y0 = stablehlo.tuple %b, %a : tuple<tensor<i32>, tensor<f32>>",
    )
    assert farm.compile(source)(1.5, 7) == (7, 1.5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("half", ["f16", "bf16"])
def test_half_conversions_are_exact_on_a_cpu_without_instructions_for_them(half):
    def convert(x, source, result):
        return farm.compile(one_op("stablehlo.convert", [f"tensor<?x{source}>"], f"tensor<?x{result}>"), "sim")(x)

    every = np.arange(2**16, dtype=np.uint16).view(DTYPES[half])
    assert_same(convert(every, half, "f32"), every.astype(np.float32))
    finite = np.unique(every[np.isfinite(every)].astype(np.float64))
    low, high = finite[:-1], finite[1:]
    ties = ((low + high) / 2).astype(np.float32)
    near = np.concatenate([ties, np.nextafter(ties, np.inf), np.float32([np.nan, np.inf, 65520, 3.4e38, 1e-45])])
    assert_same(convert(near, "f32", half).astype(np.float32), near.astype(DTYPES[half]).astype(np.float32))
    # Rounding through f32 would take these for ties.
    assert_same(convert(np.nextafter((low + high) / 2, np.inf), "f64", half).astype(np.float64), high)
