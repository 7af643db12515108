"""Every rule of the TensorFlow table, against NumPy and SciPy."""

import numpy as np
import pytest

import farm
from tests.support import DTYPES, assert_close, assert_same, function, numbered, one_op, tf_op
from tests.workers.compiler.frontend.scalar.tensorflow_references import REFERENCES, expected, operands
from workers.compiler.frontend.scalar.tensorflow_rules import RULES
from workers.compiler.ir.elements import ELEMENTS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def ops_taking(element):
    takes = [name for name, rule in RULES.items() if ELEMENTS[element].kind in rule.kinds]
    return [name for name in takes if RULES[name].result_for(element) in DTYPES]


def program_of(names, element):
    """Make one program with a result for each op, so that a type costs one compile and not ninety."""
    arguments, results, lines = [], [], []
    for number, name in enumerate(names):
        rule = RULES[name]
        types = [
            f"tensor<?x{each}>" for each in ["i1"] * rule.has_condition + [element] * (rule.arity - rule.has_condition)
        ]
        values = ", ".join(f"%x{len(arguments) + at}" for at in range(rule.arity))
        results.append(f"tensor<?x{rule.result_for(element)}>")
        lines.append(f'%y{number} = "tf.{name}"({values}) : ({", ".join(types)}) -> {results[-1]}')
        arguments += types
    return function(arguments, results, *lines)


def test_every_rule_has_a_reference():
    assert RULES.keys() == REFERENCES.keys()


# A type's ninety kernels take seconds to compile, so `make test` gives a type to one target at most. It leaves out
# three widths of integer, whose rules are those of the others.
SAMPLES = {
    "sim": ("i32", "i64", "f16", "f64", "complex<f64>"),
    "host": ("i1", "i8", "bf16", "f32", "complex<f32>"),
    "sm_80": ("ui64",),
    "gfx942": ("ui8",),
}


def case(target, element):
    otherwise = pytest.mark.large if target in ("host", "sim") else pytest.mark.exhaustive
    return pytest.param(target, element, marks=() if element in SAMPLES[target] else otherwise)


@pytest.mark.parametrize(("target", "element"), [case(target, each) for target in SAMPLES for each in DTYPES])
def test_every_op_gives_numpys_values(element, target):
    names = ops_taking(element)
    inputs = [operands(name, element) for name in names]
    program = farm.compile(program_of(names, element), target, emulate=True)
    results = program(*(array for arrays in inputs for array in arrays))
    wrong = {}
    for name, arrays, got in zip(names, inputs, results, strict=True):
        try:
            assert_close(got, expected(name, arrays, RULES[name].result_for(element)), slack=4)
        except AssertionError as error:
            wrong[name] = str(error)
    assert not wrong


@pytest.mark.parametrize(("target", "source"), [*(("sim", it) for it in DTYPES), *(case("host", it) for it in DTYPES)])
def test_casts_between_all_types(source, target):
    results = [f"tensor<*x{element}>" for element in DTYPES]
    lines = [f'%y{at} = "tf.Cast"(%x0) : (tensor<*x{source}>) -> {type_}' for at, type_ in enumerate(results)]
    x = np.resize([0, 1, 2.5, 99.75, 100, 0.25], 41).astype(DTYPES[source])
    outputs = farm.compile(function([f"tensor<*x{source}>"], results, *lines), target)(x)
    for got, dtype in zip(outputs, DTYPES.values(), strict=True):
        assert_same(got, (x.real if x.dtype.kind == "c" else x).astype(np.float64).astype(dtype))


INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("op", "element", "inputs", "want"),
    [
        ("FloorDiv", "f32", ([1.4, -1.4, 1.4, 0], [-INF, INF, INF, -1]), [-1, -1, 0, 0]),
        ("FloorDiv", "i8", ([-128, -7, 7, 5], [-1, 2, -2, 0]), [-128, -4, -4, -1]),
        ("FloorMod", "i64", ([-(2**63), -7, 7], [-1, 2, -2]), [0, 1, -1]),
        ("Pow", "i64", ([-48, 3, 2, -1, -1, 1, 0], [66, 40, -1, -3, -4, -9, 0]), [0, 3**40 - 2**64, 0, -1, 1, 1, 1]),
        ("Relu", "f32", ([NAN, -1, 2],), [NAN, 0, 2]),
        ("Maximum", "f64", ([NAN, 1], [1, NAN]), [NAN, NAN]),
        ("Sign", "f32", ([1e-40, -1e-40, NAN, 0],), [1, -1, NAN, 0]),
        ("DivNoNan", "f16", ([1, NAN, 0], [0, 0, 2]), [0, 0, 0]),
        ("MulNoNan", "f32", ([INF, NAN, 0], [0, 0, INF]), [0, 0, NAN]),
        ("Xlogy", "f32", ([0, 0], [0, NAN]), [0, 0]),
        ("Round", "f32", ([0.5, 1.5, 2.5, -2.5],), [0, 2, 2, -2]),
        ("Softplus", "f32", ([-INF, 200, INF],), [0, 200, INF]),
        ("Expm1", "f16", ([1e-4, -1e-4],), [1e-4, -1e-4]),
        ("Log1p", "f32", ([1e-20],), [1e-20]),
        ("Sin", "complex<f32>", ([1e-20j, 200j],), [1e-20j, complex(0, INF)]),
    ],
)
def test_edge_values(op, element, inputs, want, target):
    program = farm.compile(tf_op(op, element, len(inputs)), target)
    assert_same(program(*(np.array(each, DTYPES[element]) for each in inputs)), np.array(want, DTYPES[element]))


def test_a_cast_out_of_range_saturates(target):
    x = np.array([NAN, INF, -INF, 3e9, -3e9, -1.5], np.float32)
    signed, unsigned = (farm.compile(tf_op("Cast", "f32", 1, result), target)(x) for result in ("i32", "ui8"))
    assert signed.tolist() == [0, 2**31 - 1, -(2**31), 2**31 - 1, -(2**31), -1]
    assert unsigned.tolist() == [0, 255, 0, 255, 0, 0]


def test_attributes_are_honoured():
    x = np.array([-2, 1.999], np.float32)
    assert farm.compile(tf_op("LeakyRelu", arity=1, attributes="alpha = 0.5 : f32"))(x)[0] == -1
    assert farm.compile(tf_op("Cast", "f32", 1, "bf16", "Truncate = true"))(x)[1] == 2 - 2**-7
    assert farm.compile(tf_op("Cast", "f32", 1, "bf16", 'Truncate = false, device = ""'))(x)[1] == 2


def test_bias_and_select_line_up_with_leading_dimensions(target):
    cube, vector = "tensor<?x?x?xf32>", "tensor<?xf32>"
    x, bias = numbered(2, 3, 3), numbered(3)
    channels_first = farm.compile(one_op("tf.BiasAdd", [cube, vector], cube, 'data_format = "NCHW"'), target)
    assert_same(channels_first(x, bias), x + bias[:, None])
    select = farm.compile(one_op("tf.Select", ["tensor<?xi1>", cube, cube], cube), target)
    assert_same(select(np.array([True, False]), x, -x), np.stack([x[0], -x[1]]))


def test_a_graph_as_tf_function_exports_it(target):
    source = """module attributes {tf.versions = {producer = 2474 : i32}} {
      func.func @__inference_f_9(%arg0: tensor<?x2xf32> {tf._user_specified_name = "x"})
          -> (tensor<?x2xf32>, tensor<?x2xui8>) attributes {allow_soft_placement = false} {
        %cst = "tf.Const"() <{value = dense<[2.0, 3.0]> : tensor<2xf32>}> {device = ""} : () -> tensor<2xf32>
        %top = "tf.Const"() <{value = dense<[200, 255]> : tensor<2xui8>}> : () -> tensor<2xui8>
        %0 = "tf.Mul"(%arg0, %cst) {device = ""} : (tensor<?x2xf32>, tensor<2xf32>) -> tensor<?x2xf32>
        %1 = "tf.Cast"(%0) <{Truncate = false}> : (tensor<?x2xf32>) -> tensor<?x2xui8>
        %2 = "tf.Sub"(%top, %1) {T = ui8} : (tensor<2xui8>, tensor<?x2xui8>) -> tensor<?x2xui8>
        %3 = "tf.Identity"(%0) {} : (tensor<?x2xf32>) -> tensor<?x2xf32>
        return %3, %2 : tensor<?x2xf32>, tensor<?x2xui8>
      }
    }"""
    scaled, rest = farm.compile(source, target)(numbered(2, 2))
    assert scaled.tolist() == [[2, 6], [6, 12]]
    assert_same(rest, np.array([[198, 249], [194, 243]], np.uint8))
