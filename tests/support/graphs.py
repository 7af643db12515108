"""Writes TensorFlow graphs, and runs them with NumPy."""

import json
import re

import numpy as np

import farm
from tests.support import DTYPES, assert_close

VECTOR, MATRIX, UNRANKED = "tensor<?xf32>", "tensor<?x?xf32>", "tensor<*xf32>"


class Graph:
    """Builds a graph's text. Each op takes one line, starting at line 2. The arguments are %x0, %x1…"""

    def __init__(self, *arguments):
        self._types = {f"%x{number}": type_ for number, type_ in enumerate(arguments)}
        self._signature = ", ".join(f"{name}: {type_}" for name, type_ in self._types.items())
        self._lines = []

    def op(self, name, *operands, to=None, attributes=""):
        """Append an op. `to` is its result's type, or a list of types, and defaults to the first operand's."""
        types = to if isinstance(to, list) else [to or self._types[operands[0]]]
        results = [f"%v{len(self._lines)}_{number}" for number in range(len(types))]
        self._types.update(zip(results, types, strict=True))
        signature = f"({', '.join(self._types[each] for each in operands)}) -> ({', '.join(types)})"
        assigned = f"{', '.join(results)} = " if results else ""
        self._lines.append(f'  {assigned}"tf.{name}"({", ".join(operands)}) {{{attributes}}} : {signature}\n')
        return results if isinstance(to, list) else results[0]

    def constant(self, value, element="i32"):
        type_ = f"tensor<{''.join(f'{size}x' for size in np.shape(value))}{element}>"
        return self.op("Const", to=type_, attributes=f"value = dense<{json.dumps(value)}> : {type_}")

    def returning(self, *results):
        types = ", ".join(self._types[each] for each in results)
        ending = f"  return {', '.join(results)} : {types}\n"
        return f"func.func @main({self._signature}) -> ({types}) {{\n{''.join(self._lines)}{ending}}}\n"


def _unique(x):
    order = list(dict.fromkeys(x.tolist()))
    return np.array(order, x.dtype), np.array([order.index(each) for each in x.tolist()], np.int32)


def _top_k(x, k):
    indices = np.argsort(-x, axis=-1, kind="stable")[..., :k]
    return np.take_along_axis(x, indices, -1), indices.astype(np.int32)


_NUMPY = {
    "Abs": np.abs,
    "AddV2": np.add,
    "Cumsum": lambda x, axis: np.cumsum(x, int(axis), x.dtype),
    "Exp": np.exp,
    "FloorMod": np.mod,
    "Identity": lambda x: x,
    "Maximum": np.maximum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "RealDiv": np.divide,
    "Reshape": np.reshape,
    "Shape": lambda x: np.array(x.shape, np.int32),
    "Sub": np.subtract,
    "Sum": lambda x, axis: x.sum(int(axis), keepdims=True),
    "Tanh": np.tanh,
    "TopKV2": _top_k,
    "Transpose": np.transpose,
    "Unique": _unique,
}
_OP = re.compile(r'\s*(?:(?P<results>%.*?) = )?(?:"tf\.(?P<op>\w+)"|call @(?P<callee>\w+))\((?P<operands>.*?)\)')


def interpret(text, arguments, kernels=None, stateful=None):
    """Run a function without regions in NumPy. `kernels` answer its calls, and `stateful` adds ops by name."""
    header, *lines = text[text.index("func.func") :].splitlines()
    values = dict(zip(re.findall(r"(%\w+):", header), arguments, strict=True))

    def read(names):
        return [values[name] for name in re.findall(r"%[\w#]+", names)]

    for line in lines:
        if line.strip().startswith("return"):
            return tuple(read(line))
        found = _OP.match(line)
        if found["op"] == "Const":
            numbers, sizes, element = re.search(r"dense<(.*?)> : tensor<((?:\d+x)*)(\w+)>", line).groups()
            results = np.full([int(size) for size in sizes.split("x")[:-1]], json.loads(numbers), DTYPES[element])
        else:
            function = kernels[found["callee"]] if found["callee"] else {**_NUMPY, **(stateful or {})}[found["op"]]
            results = function(*read(found["operands"]))
        names = []
        for name, count in re.findall(r"(%\w+)(?::(\d+))?", found["results"] or ""):
            names += [f"{name}#{number}" for number in range(int(count))] if count else [name]
        values.update(zip(names, results if isinstance(results, tuple) else [results], strict=True))
    raise AssertionError("the function has no return")


def ranking():
    """A sample graph: elementwise ops and a reduction, on both sides of two ops that no tier has."""
    graph = Graph("tensor<?xi32>", "tensor<?x9xf32>")
    buckets = graph.op("FloorMod", "%x0", graph.constant(7))
    distinct, positions = graph.op("Unique", buckets, to=["tensor<?xi32>"] * 2)
    scores = graph.op("Mul", graph.op("Tanh", "%x1"), graph.constant(2.0, "f32"))
    best, places = graph.op("TopKV2", scores, graph.constant(3), to=["tensor<?x3xf32>", "tensor<?x3xi32>"])
    weights = graph.op("Exp", best)
    total = graph.op("Sum", weights, graph.constant(-1), to="tensor<?x1xf32>", attributes="keep_dims = true")
    return graph.returning(graph.op("Neg", distinct), positions, graph.op("RealDiv", weights, total), places)


def assert_ranks(remaining, built):
    """Check that the partitioned `ranking` graph, with the kernels in `built`, gives the whole graph's results."""
    inputs = (np.arange(40, 0, -3, dtype=np.int32), np.random.default_rng(0).normal(size=(5, 9)).astype(np.float32))
    kernels = {path.parent.name: farm.load(path.parent) for path in built.glob("*/metadata.json")}
    for got, want in zip(interpret(remaining.read_text(), inputs, kernels), interpret(ranking(), inputs), strict=True):
        assert_close(got, want)
