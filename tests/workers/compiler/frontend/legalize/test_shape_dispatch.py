"""Programs that compute shapes and branch on them, as TensorFlow's kernel templates do."""

import itertools

import numpy as np
import pytest

import farm
from farm.project.templates import fill
from tests.support import assert_close, assert_same, function, numbered
from tests.support.templates import ANY, OUT, SHAPE, broadcasting, dispatching, flattening, reshape, template, tensor

SUBTRACT = broadcasting("subtract")
# Each case of a dispatch is taken by at least one of these pairs of shapes.
PAIRS = [
    ((), ()),
    ((1, 1, 1), (2, 3)),
    ((2, 3), ()),
    ((2, 3, 2, 1, 2, 2, 3), (2, 3, 2, 1, 2, 2, 3)),
    ((1, 2, 3), (2, 3)),
    ((4, 1), (3,)),
    ((1, 2, 3, 1, 2, 1), (1, 1, 1, 2, 3)),
    ((0, 3), (0, 3)),
    ((2, 0, 1), (1, 3)),
    ((1,), (3, 0)),
]


def built(text, target="host", type_="f32", output_type=None):
    return farm.compile(fill(text.encode(), type_, output_type or type_), target)


def operands(left, right):
    return numbered(*left), np.asarray(numbered(*right) ** 2 + 0.5)


def test_a_dispatch_on_shapes_broadcasts_and_reports_what_it_cannot(target):
    program = built(dispatching(SUBTRACT), target)
    for x, y in itertools.starmap(operands, PAIRS):
        assert_same(program(x, y), x - y)
    with pytest.raises(farm.FarmError, match=r"Mine_GPU_DT_FLOAT_DT_FLOAT: the shapes \[2, 3\] and \[4\] do not broad"):
        program(*operands((2, 3), (4,)))
    with pytest.raises(farm.FarmError, match="more than 3 dimensions, 100% sure"):
        program(*operands((2, 1, 2, 1), (2, 1, 2)))
    assert_same(program(*operands((2,), ())), numbered(2) - 1.5)


@pytest.mark.parametrize("gpu", ["sm_80", "gfx942"])
def test_cases_that_repeat_the_last_one_cost_no_device_function(gpu):
    program = built(dispatching(SUBTRACT, most=5), gpu)
    assert program.device_binary.startswith(b"\x7fELF")
    assert len(program.metadata["device_functions"]) == 2


def test_cases_that_differ_are_each_computed_as_written(target):
    def swapped(types, rank):
        return [SUBTRACT(types[::-1], rank)[0].replace("%v0, %v1", "%v1, %v0")]

    instead = {"left": broadcasting("add"), "equal": swapped, 2: broadcasting("multiply")}
    program = built(dispatching(SUBTRACT, instead=instead), target)
    add, subtract, multiply = np.add, np.subtract, np.multiply
    rules = [add, add, subtract, lambda x, y: y - x, subtract, multiply, subtract, subtract, multiply, add]
    for pair, rule in zip(PAIRS, rules, strict=True):
        assert_same(program(*operands(*pair)), rule(*operands(*pair)))
    with pytest.raises(farm.FarmError, match="more than 3 dimensions"):
        program(*operands((2, 1, 2, 1), (2, 1, 2)))


@pytest.mark.parametrize(
    ("written", "altered", "pair", "outcome"),
    [
        # Equal counts are not equal shapes: this case takes what does not broadcast, up to the last reshape.
        (
            "arith.andi %eq1, %eq2 : i1",
            "arith.cmpi eq, %n0, %n1 : index",
            ((2, 1), (1, 2)),
            r"\[2\] cannot be reshaped to \[2, 2\]",
        ),
        ("%k1 = arith.constant 1", "%k1 = arith.constant 2", ((2, 1), (3,)), "does not have rank 1"),
        ("%is_left = arith.cmpi eq, %n0", "%is_left = arith.cmpi eq, %n1", ((3,), ()), r"cannot be reshaped to \[\]"),
        ("%top0, %rank1 : index\n%k1", "%rank1, %top0 : index\n%k1", ((2, 3), (3,)), "does not have rank 1"),
        ("%common =", '%no = arith.constant false\ncf.assert %no, "not equal"\n%common =', ((2,), (2,)), "not equal"),
    ],
    ids=["counts", "rank", "side", "minimum", "assertion"],
)
def test_a_case_whose_condition_is_wrong_is_not_taken_for_a_fast_path(written, altered, pair, outcome):
    text = dispatching(SUBTRACT, most=2)
    assert written in text
    with pytest.raises(farm.FarmError, match=outcome):
        built(text.replace(written, altered))(*operands(*pair))


def test_a_result_that_is_not_reshaped_has_the_rank_of_its_case():
    text = dispatching(SUBTRACT, most=2).replace(f"return %y : {OUT}", f"return %left : {OUT}")
    program = built(text)
    for pair, shape in {((), (2, 3)): (6,), ((2, 3), (2, 3)): (6,), ((2, 3, 1), (4,)): (6, 4)}.items():
        x, y = operands(*pair)
        assert_same(program(x, y), (x - y).reshape(shape))


def test_three_operands_merge_together_up_to_the_templates_own_rank(target):
    text = dispatching(broadcasting("select"), ["i1", "elem_type", "elem_type"], 6, "mhlo.dynamic_reshape", "chlo")
    program = built(text, target, "i32")
    assert len(program.metadata["device_functions"]) <= 2
    for shapes in [[(2, 3)] * 3, [(), (2, 3), (3,)], [(2, 1, 1, 2, 1, 1), (2, 1, 1, 2, 1), (2, 1, 1, 2)]]:
        first, x, y = (numbered(*shape, dtype=np.int32) for shape in shapes)
        assert_same(program(first % 2 == 0, x, -y), np.where(first % 2 == 0, x, -y))


@pytest.mark.parametrize(
    ("body", "output_type", "rule"),
    [
        (broadcasting("compare", "comparison_direction = #chlo<comparison_direction LT>"), "i1", np.less),
        (broadcasting("complex"), "c64", lambda x, y: (x + 1j * y).astype(np.complex64)),
    ],
    ids=["less", "complex"],
)
def test_a_dispatch_may_give_another_type(body, output_type, rule):
    x, y = operands((4, 1), (3,))
    assert_same(built(dispatching(body), "sim", "f32", output_type)(x, y), rule(x, y))


@pytest.mark.parametrize("op", ["tensor.reshape", "mhlo.dynamic_reshape"])
def test_a_flattened_operand_gets_its_rank_back_from_one_kernel(op, target):
    one = '"chlo.constant_like"(%v) {value = #complex.number<:scalar_type 1.0, 0.0> : elem_type}'
    lines = [
        f"%one = {one} : ({tensor(1)}) -> {tensor(1)}",
        f"%sum = mhlo.add %v, %one : {tensor(1)}",
        f"%w = mhlo.abs %sum : ({tensor(1)}) -> {tensor(1, 'output_type')}",
    ]
    program = built(flattening(*lines, op=op), target, "c64", "f32")
    assert len(program.metadata["device_functions"]) == (target == "sim")
    for shape in [(), (5,), (2, 0), (2, 1, 3, 1, 2, 1, 2, 2)]:
        x = np.asarray(numbered(*shape) * np.complex64(1j))
        assert_close(program(x), np.abs(x + 1))


def test_elementwise_mhlo_takes_unranked_tensors_and_keeps_its_lines():
    lines = [
        "%zero = mhlo.constant dense<0.0> : tensor<elem_type> // not tensor<*xf32>",
        f"%floor = chlo.broadcast_maximum %x1, %zero : ({ANY}, tensor<elem_type>) -> {ANY}",
        f"%above = mhlo.compare GT, %x0, %floor : ({ANY}, {ANY}) -> tensor<*xi1>",
        f"%minus = mhlo.negate %x0 : {ANY}",
        f"%y0 = mhlo.select %above, %x0, %minus : tensor<*xi1>, {ANY}",
    ]
    text = function([ANY, ANY], [OUT], *lines)
    x = numbered(2, 1, 3)
    assert_same(built(text)(x, 7 - x), np.where(x > 7 - x, x, -x))
    with pytest.raises(farm.FarmError, match="do not match"):
        built(text)(x, numbered(3))
    with pytest.raises(farm.CompileError, match=r":5:12: .*'tf.Unique' is not supported"):
        built(text.replace(f"mhlo.negate %x0 : {ANY}", f'"tf.Unique"(%x0) : ({ANY}) -> {ANY}'))
    with pytest.raises(farm.CompileError, match="need a rank"):
        built(
            text.replace(
                f"mhlo.negate %x0 : {ANY}",
                f'"mhlo.reverse"(%x0) {{dimensions = dense<0> : tensor<1xi64>}} : ({ANY}) -> {ANY}',
            )
        )


def test_constraints_are_reported_errors():
    program = built(
        template(
            ["elem_type"] * 3,
            f"%fit = shape.cstr_broadcastable %s0, %s1 : {SHAPE}, {SHAPE}",
            f"%same = shape.cstr_eq %s0, %s2 : {SHAPE}, {SHAPE}",
            "%few = arith.cmpi ule, %n1, %n0 : index",
            '%small = shape.cstr_require %few, "the second is larger"',
            "%all = shape.assuming_all %fit, %same, %small",
            f"%y = shape.assuming %all -> {OUT} {{",
            f"%sum = chlo.broadcast_add %x0, %x1 : ({ANY}, {ANY}) -> {OUT}",
            f"shape.assuming_yield %sum : {OUT} }}",
        )
    )
    x = numbered(2, 3)
    assert_same(program(x, x[0], x), x + x[0])
    for second, third, says in [
        ((2,), (2, 3), "not broadcast"),
        ((3,), (), "not match"),
        ((2, 2, 3), (2, 3), "larger"),
    ]:
        with pytest.raises(farm.FarmError, match=says):
            program(x, numbered(*second), numbered(*third))


def test_sizes_and_shapes_pass_through_branches_on_the_host():
    program = built(
        template(
            ["elem_type"] * 2,
            f"%fit = shape.is_broadcastable %s0, %s1 : {SHAPE}, {SHAPE}",
            "%one = arith.constant 1 : index",
            f"%shape = scf.if %fit -> {SHAPE} {{ scf.yield %s1 : {SHAPE} }} else {{",
            f"%rank = tensor.rank %x1 : {ANY}",
            f"%rows = tensor.dim %x1, %one : {ANY}",
            f"%columns = tensor.extract %s0[%one] : {SHAPE}",
            "%three = tensor.from_elements %rank, %rows, %columns : tensor<3xindex>",
            f"%any = tensor.cast %three : tensor<3xindex> to {SHAPE}",
            f"scf.yield %any : {SHAPE} }}",
            reshape("%y", "%x0", "%shape", (ANY, SHAPE, OUT)),
        ),
        "sim",
    )
    x = numbered(6, 4)
    assert program.metadata["device_functions"] == []
    assert_same(program(x, numbered(1, 6, 4)), x[None])
    assert_same(program(x, numbered(5, 3)), x.reshape(2, 3, 4))
    with pytest.raises(farm.FarmError, match=r"the shape \[5\] has no dimension 1"):
        program(x, numbered(5))
    with pytest.raises(farm.FarmError, match=r"\[6, 4\] cannot be reshaped to \[2, 2, 4\]"):
        program(x, numbered(5, 2))


def test_a_shape_is_a_tensor_only_once_its_length_is_known():
    lines = [f"%shape = shape.shape_of %x0 : tensor<*xf32> -> {SHAPE}"]
    cast = "%y0 = arith.index_cast %{} : tensor<{n}xindex> to tensor<{n}xi64>"
    with pytest.raises(farm.CompileError, match=r":2:.*a shape of unknown rank cannot be used as a tensor"):
        farm.compile(function(["tensor<*xf32>"], ["tensor<?xi64>"], *lines, cast.format("shape", n="?")))
    lines += [f"%pair = tensor.cast %shape : {SHAPE} to tensor<2xindex>", cast.format("pair", n=2)]
    assert_same(farm.compile(function(["tensor<*xf32>"], ["tensor<2xi64>"], *lines))(numbered(4, 7)), np.array([4, 7]))
