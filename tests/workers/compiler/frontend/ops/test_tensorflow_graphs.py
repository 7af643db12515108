"""TensorFlow's ops that are not elementwise, against what its documentation says that they give."""

import numpy as np
import pytest
import scipy.special

import farm
from tests.support import DTYPES, assert_close, function, numbered, one_op

X = numbered(2, 3, 4) % 7 - 2
ROWS = np.int32([[1, 0], [2, 9], [1, 0], [0, 2]])
ELEMENTS = {np.dtype(dtype): name for name, dtype in DTYPES.items()}


def updated(how):
    result = X.copy()
    for row, update in zip(ROWS, numbered(4, 4), strict=True):
        if row[0] < 2 and row[1] < 3:
            result[tuple(row)] = how(result[tuple(row)], update)
    return result


# Each case is an op, its operands, its attributes and its result. An operand that is a list or a number becomes a
# constant, and an array becomes an argument.
CASES = [
    ("Transpose", [X, [2, 0, 1]], "", X.transpose(2, 0, 1)),
    ("ExpandDims", [X, -2], "", X[:, :, None]),
    ("Squeeze", [X[:1, :, :1]], "squeeze_dims = [-1]", X[:1, :, 0]),
    ("Reshape", [X, [4, -1]], "", X.reshape(4, -1)),
    ("Reshape", [X, np.int32([-1, 2, 2])], "", X.reshape(-1, 2, 2)),
    ("Shape", [X], "", np.int64(X.shape)),
    ("BroadcastTo", [X[:, :1], np.int32([5, 2, 3, 4])], "", np.broadcast_to(X[:, :1], (5, 2, 3, 4))),
    ("Fill", [np.int32([2, 3]), np.array(1.5, np.float32)], "", np.full((2, 3), 1.5, np.float32)),
    ("ConcatV2", [X, X[:, :1] + 1, -2], "", np.concatenate([X, X[:, :1] + 1], 1)),
    ("Pack", [X, -X], "axis = -2", np.stack([X, -X], -2)),
    (
        "OneHot",
        [np.int32([[0, -1], [2, 1]]), 3, X[0, 0, 0], X[0, 0, 2]],
        "axis = 1",
        np.float32([[[-1, 1], [1, 1], [1, 1]], [[1, 1], [1, -1], [-1, 1]]]),
    ),
    ("Range", [np.array(9, np.int32), 2, -3], "", np.int32([9, 6, 3])),
    ("Range", [np.array(each, np.float32) for each in (1, 2.1, 0.5)], "", np.float32([1, 1.5, 2])),
    ("Slice", [X, np.int32([1, 0, 1]), [1, -1, 2]], "", X[1:, :, 1:3]),
    (
        "StridedSlice",
        [X, [-1, 0, 0, 3], [0, 0, 0, -9], [1, 1, 1, -2]],
        "shrink_axis_mask = 1, new_axis_mask = 2, ellipsis_mask = 4",
        X[-1, None, ..., 3:-9:-2],
    ),
    ("StridedSlice", [X, np.int32([1, 1]), [0, 99], [-1, 1]], "begin_mask = 1, end_mask = 1", X[::-1, 1:99]),
    ("Gather", [X, np.int64([1, 1, 0])], "", X[[1, 1, 0]]),
    (
        "GatherV2",
        [X, np.int32([[3, 4], [-1, 0]]), 2],
        "batch_dims = 1",
        np.stack([X[0][:, [3, 0]] * [1, 0], X[1][:, [0, 0]] * [0, 1]]).astype(np.float32),
    ),
    ("GatherNd", [X, ROWS], "", np.stack([X[1, 0], X[0, 0] * 0, X[1, 0], X[0, 2]])),
    ("ScatterNd", [ROWS, numbered(4, 4), [2, 3, 4]], "", updated(np.add) - X),
    *(
        (f"TensorScatter{name}", [X, ROWS, numbered(4, 4)], "", updated(how))
        for name, how in {
            "Add": np.add,
            "Sub": np.subtract,
            "Max": np.maximum,
            "Min": np.minimum,
            "Update": lambda _, new: new,
        }.items()
    ),
    ("Sum", [X, [0, -1]], "keep_dims = true", X.sum((0, 2), keepdims=True)),
    ("Sum", [np.ones(3000, np.float16), 0], "", np.float16(3000)),
    ("Prod", [X, 2], "", X.prod(2)),
    ("Mean", [X, [1, 2]], "", X.mean((1, 2))),
    ("Mean", [np.int8([[100, 101], [-3, 0]]), 1], "", np.int8([100, -1])),
    ("Max", [X[:, :0], 1], "", np.full((2, 4), -np.inf, np.float32)),
    ("Min", [np.uint8([[200, 255]]), 1], "", np.uint8([200])),
    ("All", [X > -2, 1], "", (X > -2).all(1)),
    ("Any", [X > 3, []], "", X > 3),
    ("Softmax", [X * 50], "", scipy.special.softmax(X * 50, -1)),
    ("LogSoftmax", [X], "", scipy.special.log_softmax(X, -1)),
    ("MatMul", [X[0], X[1]], "transpose_a = true", X[0].T @ X[1]),
    ("BatchMatMulV2", [X[:, None] + 1j, X[:1] * 1j], "adj_y = true", (X[:, None] + 1j) @ (X[:1] * 1j).conj().mT),
    (
        "_FusedMatMul",
        [X[0], X[1], X[0, :, 0]],
        'transpose_b = true, fused_ops = ["BiasAdd", "Relu"]',
        np.maximum(X[0] @ X[1].T + X[0, :, 0], 0),
    ),
]


def graph(cases, is_dynamic):
    """Make one program for all the cases. Its results are unranked, so their shapes are inferred."""
    arguments, types, lines = [], [], []
    for number, (name, operands, attributes, result) in enumerate(cases):
        names, own = [], []
        for operand in operands:
            sizes = np.shape(operand)
            if isinstance(operand, np.ndarray | np.generic):
                # The length of a vector of sizes or of an index decides a rank, so it stays static.
                sizes = [
                    "?" if is_dynamic and (operand.dtype != np.int32 or at < len(sizes) - 1) else size
                    for at, size in enumerate(sizes)
                ]
                own.append(f"tensor<{''.join(f'{size}x' for size in sizes)}{ELEMENTS[operand.dtype]}>")
                names.append(f"%x{len(arguments)}")
                arguments.append(operand)
                types.append(own[-1])
            else:
                own.append(f"tensor<{''.join(f'{size}x' for size in sizes)}i32>")
                names.append(f"%c{len(lines)}")
                value = f"dense<{'' if operand == [] else operand}> : {own[-1]}"
                lines.append(f'{names[-1]} = "tf.Const"() <{{value = {value}}}> : () -> {own[-1]}')
        given = f"({', '.join(own)}) -> tensor<*x{ELEMENTS[result.dtype]}>"
        lines.append(f'%y{number} = "tf.{name}"({", ".join(names)}) <{{{attributes}}}> : {given}')
    return function(types, [f"tensor<*x{ELEMENTS[case[-1].dtype]}>" for case in cases], *lines), arguments


@pytest.mark.parametrize(
    ("target", "is_dynamic"),
    [
        ("sim", False),
        ("host", True),
        pytest.param("host", False, marks=pytest.mark.large),
        pytest.param("sim", True, marks=pytest.mark.exhaustive),
    ],
)
def test_each_op(target, is_dynamic):
    source, arguments = graph(CASES, is_dynamic)
    for case, got in zip(CASES, farm.compile(source, target)(*arguments), strict=True):
        try:
            assert_close(got, np.asarray(case[-1]))
        except AssertionError as error:
            raise AssertionError(case[0]) from error


@pytest.mark.parametrize(
    ("case", "says"),
    [
        (("MatMul", [X[0], X[1]], ""), r"tf.MatMul: the shapes \[3, 4\] and \[3, 4\] do not match"),
        (("Reshape", [X, np.int32([5, -1])], ""), r"cannot be reshaped to \[5, 4\]"),
        (("Slice", [X, np.int32([1, 0, 3]), [1, 1, 2]], ""), "is not within the shape"),
        (("ConcatV2", [X, X[:1], 1], ""), "cannot be joined"),
        (("Fill", [np.int32([2, -3]), X[0, 0, 0]], ""), "negative size"),
    ],
)
def test_shapes_that_do_not_suit_are_an_error_before_any_access(case, says):
    source, arguments = graph([(*case, X)], is_dynamic=True)
    with pytest.raises(farm.ArgumentError, match=says):
        farm.compile(source, "sim")(*arguments)


MATRIX = "tensor<?x?xf32>"


@pytest.mark.parametrize(
    ("name", "operands", "says"),
    [
        ("Sum", [MATRIX, "tensor<i32>"], "needs its axes at compile time"),
        ("Softmax", ["tensor<*xf32>"], "needs to know the rank"),
        ("MatMul", [MATRIX], "has 1 operands"),
        ("MatMul", [MATRIX, "tensor<?xf32>"], "takes matrices"),
        ("Gather", [MATRIX, MATRIX], "does not take f32 there"),
        ("Squeeze", [MATRIX], "Give `squeeze_dims`"),
    ],
)
def test_an_op_that_cannot_be_compiled_says_why(name, operands, says):
    with pytest.raises(farm.CompileError, match=f"(?s)<source>:2:9: .*{says}"):
        farm.compile(one_op(f"tf.{name}", operands, "tensor<*xf32>"))
