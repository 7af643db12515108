"""What each TensorFlow op gives by NumPy and SciPy, and operands on which to try it."""

import numpy as np
from scipy import special

from tests.support import DTYPES
from workers.compiler.frontend.scalar.tensorflow_rules import RULES
from workers.compiler.ir.elements import ELEMENTS


def is_integer(x):
    return x.dtype.kind in "iu"


def divide(x, y):
    return (x - np.fmod(x, y)) // y if is_integer(x) else x / y


def shift_count(x, count):
    return np.clip(count, 0, x.dtype.itemsize * 8 - 1)


REFERENCES = {
    **dict.fromkeys(("Abs", "ComplexAbs"), np.abs),
    **dict.fromkeys(("Add", "AddV2", "BiasAdd"), np.add),
    **dict.fromkeys(("Div", "RealDiv"), divide),
    **dict.fromkeys(("Identity", "StopGradient", "Cast"), lambda x: x),
    **dict.fromkeys(("Inv", "Reciprocal"), lambda x: divide(np.ones_like(x), x)),
    **dict.fromkeys(("Mod", "TruncateMod"), np.fmod),
    **dict.fromkeys(("Rint", "Round"), np.round),
    **dict.fromkeys(("Select", "SelectV2"), np.where),
    **{name: getattr(np, name.lower()) for name in ("Angle", "Ceil", "Conj", "Cos", "Cosh", "Equal", "Exp", "Expm1")},
    **{name: getattr(np, name.lower()) for name in ("Floor", "Greater", "Imag", "Invert", "IsFinite", "IsInf")},
    **{name: getattr(np, name.lower()) for name in ("IsNan", "Less", "Log", "Log1p", "Maximum", "Minimum", "Real")},
    **{name: getattr(np, name.lower()) for name in ("Sign", "Sin", "Sinh", "Sqrt", "Square", "Tan", "Tanh")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh")},
    **{name: getattr(special, name.lower()) for name in ("Digamma", "Erf", "Erfc", "Xlog1py", "Xlogy")},
    "ApproximateEqual": lambda x, y: abs(x - y) < 1e-5,
    "Atan2": np.arctan2,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "ClipByValue": lambda x, low, high: np.maximum(np.minimum(x, high), low),
    "Complex": lambda x, y: x + 1j * y,
    "DivNoNan": lambda x, y: np.where(y == 0, 0, x / y),
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "GreaterEqual": np.greater_equal,
    "LeakyRelu": lambda x: np.where(x > 0, x, 0.2 * x),
    "LeftShift": lambda x, y: x << shift_count(x, y),
    "LessEqual": np.less_equal,
    "Lgamma": special.gammaln,
    "LogicalAnd": np.logical_and,
    "LogicalNot": np.logical_not,
    "LogicalOr": np.logical_or,
    "Mul": np.multiply,
    "MulNoNan": np.multiply,
    "Neg": np.negative,
    "NextAfter": np.nextafter,
    "NotEqual": np.not_equal,
    "OnesLike": np.ones_like,
    "Polygamma": special.polygamma,
    "Pow": np.power,
    "Relu": lambda x: np.maximum(x, 0),
    "Relu6": lambda x: np.clip(x, 0, 6),
    "ReluGrad": lambda gradient, feature: np.where(feature > 0, gradient, 0),
    "RightShift": lambda x, y: x >> shift_count(x, y),
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Selu": lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Softsign": lambda x: x / (1 + abs(x)),
    "SquaredDifference": lambda x, y: (x - y) * np.conj(x - y),
    "Sub": np.subtract,
    "TruncateDiv": lambda x, y: divide(x, y) if is_integer(x) else np.trunc(x / y),
    "Xdivy": np.divide,
    "ZerosLike": np.zeros_like,
    "Zeta": special.zeta,
}
# This many elements fill two GPU blocks and part of a third, even at the largest default unroll factor.
COUNT = 2 * 256 * 16 + 13


def operands(name, element):
    random, kind = np.random.default_rng(7), ELEMENTS[element].kind
    if kind in "biu":
        low, high = {"b": (0, 2), "i": (-100, 100), "u": (0, 256)}[kind]
        values = random.integers(low, high, (3, 61))
        values[values == 0] += kind != "b"
    else:
        # Sixteenths are exact in every float type, and odd ones are not poles of the gamma functions.
        values = (2 * random.integers(-24, 32, (3, 61)) + 1) / 16
        values = values + 1j * np.roll(values, 7) if kind == "c" else values
    if name == "Pow" and kind == "i":
        values[1] = abs(values[1])
    if name == "Polygamma":
        values = np.stack([np.floor(abs(values[0])), abs(values[1]) + 1])
    if name == "Zeta":
        values = abs(values) + 1.25
    arrays = [np.resize(row, COUNT).astype(DTYPES[element]) for row in values[: RULES[name].arity]]
    return [np.arange(COUNT) % 3 == 0, *arrays[1:]] if RULES[name].has_condition else arrays


def expected(name, arrays, result):
    widen = {"f": np.float64, "V": np.float64, "c": np.complex128} if name != "NextAfter" else {}
    wide = [array.astype(widen.get(array.dtype.kind, array.dtype)) for array in arrays]
    return np.asarray(REFERENCES[name](*wide)).astype(DTYPES[result])
