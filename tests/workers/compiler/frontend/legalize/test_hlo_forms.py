"""Ops and spellings of StableHLO and MHLO that JAX does not write."""

import numpy as np
import pytest

import farm
from tests.support import assert_same, function, numbered, one_op

M, V, S = "tensor<?x?xf32>", "tensor<?xf32>", "tensor<f32>"
A, B = numbered(2, 3), numbered(3, 3)


@pytest.mark.parametrize("dialect", ["stablehlo", "mhlo"])
def test_dots_einsums_and_maps(dialect, target):
    source = function(
        [M, M],
        [M, M, V, M],
        f'%y0 = "{dialect}.dot"(%x0, %x1) : ({M}, {M}) -> {M}',
        f'%y1 = "{dialect}.einsum"(%x0, %x1) {{einsum_config = "...k,jk->j..."}} : ({M}, {M}) -> {M}',
        f'%y2 = "{dialect}.einsum"(%x0, %x1) {{einsum_config = "ik,kk"}} : ({M}, {M}) -> {V}',
        f'%y3 = "{dialect}.map"(%x0, %y0) ({{ ^bb0(%a: {S}, %b: {S}):',
        f"  %c = {dialect}.subtract %b, %a : {S}",
        f"  {dialect}.return %c : {S}",
        f"}}) {{dimensions = {'array<i64: 0, 1>' if dialect == 'stablehlo' else 'dense<[0, 1]> : tensor<2xi64>'}}}",
        f"  : ({M}, {M}) -> {M}",
    )
    for got, want in zip(
        farm.compile(source, target)(A, B), [A @ B, B @ A.T, A @ B.diagonal(), A @ B - A], strict=True
    ):
        assert_same(got, want)


def test_an_equation_that_does_not_fit_is_refused():
    with pytest.raises(farm.CompileError, match="the equation 'ij,jk->iz'"):
        farm.compile(one_op("stablehlo.einsum", [M, M], M, 'einsum_config = "ij,jk->iz"'))


def test_a_branch_chooses_its_results_shape_and_a_tuple_goes_through_a_call(target):
    pair = f"tuple<{V}, {V}>"
    source = f"""func.func private @twice(%x: {V}) -> {pair} {{
      %long = stablehlo.concatenate %x, %x, dim = 0 : ({V}, {V}) -> {V}
      %both = stablehlo.tuple %x, %long : {pair}
      return %both : {pair}
    }}
    func.func @main(%x: {V}, %is_long: tensor<i1>) -> {V} {{
      %y = "stablehlo.if"(%is_long) ({{
        %both = func.call @twice(%x) : ({V}) -> {pair}
        %long = stablehlo.get_tuple_element %both[1] : ({pair}) -> {V}
        stablehlo.return %long : {V}
      }}, {{
        stablehlo.return %x : {V}
      }}) : (tensor<i1>) -> {V}
      %z = stablehlo.negate %y : {V}
      return %z : {V}
    }}"""
    program = farm.compile(source, target)
    assert [program(numbered(2), choice).tolist() for choice in (True, False)] == [[-1, -2, -1, -2], [-1, -2]]


def test_a_scatter_skips_each_window_that_is_even_partly_outside(target):
    rows = "tensor<?x2xf32>"
    source = function(
        [V, "tensor<?x1xi64>", rows],
        [V],
        f'%y0 = "stablehlo.scatter"(%x0, %x1, %x2) ({{ ^bb0(%a: {S}, %b: {S}):',
        f"  %c = stablehlo.add %a, %b : {S}",
        f"  stablehlo.return %c : {S}",
        "}) {scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1],",
        f"  scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}} : ({V}, tensor<?x1xi64>, {rows}) -> {V}",
    )
    starts = np.int64([[-1], [3], [2**63 - 1], [-(2**63)], [0]])
    assert farm.compile(source, target)(np.zeros(4, np.float32), starts, numbered(5, 2)).tolist() == [9, 10, 0, 0]


def test_a_loop_keeps_the_largest_unsigned_numbers_on_the_host(target):
    u = "tensor<ui64>"
    source = function(
        [],
        [u],
        f"%top = stablehlo.constant dense<{2**64 - 1}> : {u}",
        f"%step = stablehlo.constant dense<{2**62}> : {u}",
        f"%y0 = stablehlo.while(%n = %top) : {u} cond {{",
        f"  %more = stablehlo.compare GT, %n, %step : ({u}, {u}) -> tensor<i1>",
        "  stablehlo.return %more : tensor<i1>",
        f"}} do {{ %less = stablehlo.subtract %n, %step : {u}",
        f"  stablehlo.return %less : {u} }}",
    )
    assert farm.compile(source, target)() == 2**62 - 1


@pytest.mark.parametrize(("element", "dtype"), [("f32", np.float32), ("ui8", np.uint8), ("i64", np.int64)])
def test_a_resource_is_data_and_must_have_its_types_size(element, dtype):
    values, type_ = numbered(6, dtype=dtype), f"tensor<6x{element}>"

    def source(data):
        body = function([], [type_], f"%y0 = stablehlo.constant dense_resource<weights> : {type_}")
        return body + f'{{-# dialect_resources: {{ builtin: {{ weights: "0x08000000{data.hex()}" }} }} #-}}'

    assert_same(farm.compile(source(values.tobytes()), "sim")(), values)
    with pytest.raises(farm.CompileError, match=f"has {values.nbytes - 1} bytes"):
        farm.compile(source(values.tobytes()[1:]))


def test_quantized_ops_are_refused_together():
    v, q = "tensor<4xf32>", "tensor<4x!quant.uniform<i8:f32, 0.5>>"
    there = f"%q = stablehlo.uniform_quantize %x0 : ({v}) -> {q}"
    with pytest.raises(farm.CompileError, match=r"types are not supported: .*_quantize' \(line 2\), .*\(line 3\)"):
        farm.compile(function([v], [v], there, f"%y0 = stablehlo.uniform_dequantize %q : ({q}) -> {v}"))


def test_collectives_and_infeeds_are_refused_together_wherever_they_are():
    v = "tensor<4xf32>"
    source = function(
        [v, "tensor<i32>"],
        [v],
        "%token = stablehlo.create_token : !stablehlo.token",
        f'%in, %next = "stablehlo.infeed"(%token) : (!stablehlo.token) -> ({v}, !stablehlo.token)',
        '%y0 = "stablehlo.case"(%x1) ({',
        f'  %all = "stablehlo.collective_broadcast"(%x0) {{replica_groups = dense<0> : tensor<1x1xi64>}}'
        f" : ({v}) -> {v}",
        f"  stablehlo.return %all : {v} }}) : (tensor<i32>) -> {v}",
    )
    with pytest.raises(farm.CompileError, match=r"infeed' \(line 3\).*broadcast' \(line 5\)"):
        farm.compile(source)
