"""Turns the `farm` ops into a ranked program: shape checks for the host, and a `linalg.generic` for each kernel."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from workers.compiler.contexts import front
from workers.compiler.diagnostics import Diagnostic
from workers.compiler.elements import ELEMENTS
from workers.compiler.host_calls import SCRATCH_WORDS, HostCalls, declare_support
from workers.compiler.ir import POINTER, Op, TensorType, body_of, integers, ops_in
from workers.compiler.legalize.stage import ENTRY, Program
from workers.compiler.signature import MAX_RANK
from workers.compiler.specialize.fusion import Fusion
from workers.compiler.specialize.graph import Applied, Counter, Dims, HostSize, Node, Packed, Splat, Stored
from workers.compiler.specialize.host_values import HostValues, as_element, indices_of
from workers.compiler.specialize.shapes import Shape, Shapes, Sizes, Unranked, as_value
from workers.compiler.specialize.views import view

_CONVERSIONS = ("stablehlo.convert", "mhlo.convert", "arith.index_cast", "arith.index_castui")
_WIDE_INTEGERS = ("i32", "i64", "index")


def specialize(legalized: Program, max_rank: int) -> Program:
    program = Program(front.copy_of(legalized.module), legalized.signature)
    source, arguments = program.function, program.signature.arguments
    flattened = [TensorType(_signless(each), (None,) if each.sizes is None else each.sizes) for each in arguments]
    with front.at(body_of(program.module)), front.located(source.location):
        declare_support(front)
        function = front.function(ENTRY, [POINTER, *map(str, flattened)], public=True)
        state, *tensors = body_of(function).arguments
        with front.at(body_of(function)):
            results = _Specializer(HostCalls(front, state), max_rank).run(source, tensors, program.signature.results)
        front.finish(function, results)
    source.erase()
    return program


def _signless(type_: TensorType) -> str:
    return ELEMENTS[type_.element].signless


def _listed(count: int) -> str:
    return ", ".join(["%s"] * (count - 1)) + " and %s"


class _Specializer:
    def __init__(self, host: HostCalls, max_rank: int) -> None:
        self._host = host
        self._shapes = Shapes(host)
        self._fusion = Fusion(self._shapes, max_rank)
        self._host_values = HostValues()
        self._handlers: dict[str, Callable[..., Node]] = {
            "arith.constant": self._constant,
            "farm.broadcast": self._broadcast,
            "farm.cast": lambda op, type_, node: node,
            "farm.iota": self._iota,
            "farm.map": self._map,
            "farm.pack": self._pack,
            "farm.pick": self._pick,
            "farm.reshape": self._reshape,
            "farm.size": self._size,
            "farm.splat": self._splat,
        }

    def run(self, source: Op, tensors: Sequence[Any], declared: Sequence[TensorType]) -> list[Any]:
        block = body_of(source)
        nodes = {
            argument: self._argument(number, TensorType.of(argument.type), tensor)
            for number, (argument, tensor) in enumerate(zip(block.arguments, tensors, strict=True))
        }
        *ops, terminator = ops_in(block)
        for op in ops:
            operands = [nodes[operand] for operand in op.operands]
            with front.located(op.location):
                if op.name == "farm.assert":
                    self._assert(op, *operands)
                else:
                    type_ = TensorType.of(op.results[0].type)
                    nodes[op.results[0]] = self._as_declared(self._handlers[op.name](op, type_, *operands), type_)
        returned = [
            self._as_declared(nodes[value], type_) for value, type_ in zip(terminator.operands, declared, strict=True)
        ]
        stored = self._fusion.store(returned)
        for number, node in enumerate(stored):
            self._host.call("set_result_shape", number, self._shapes.record(self._shapes.normal(node.shape)))
        return [node.tensor for node in stored]

    def _argument(self, number: int, type_: TensorType, tensor: Any) -> Node:
        shape = Unranked(frozenset({number}), self._host.call("argument_shape", number))
        if type_.sizes is None:
            return Stored(_signless(type_), shape, tensor)
        message = f"argument {number} has shape %s, but the kernel takes {type_}"
        return Stored(_signless(type_), self._shapes.ranked(shape, type_.sizes, message), tensor)

    def _as_declared(self, node: Node, type_: TensorType) -> Node:
        """Hold a value to the type that the source gives it."""
        if type_.sizes is None:
            return node
        message = f"a value of shape %s does not fit its type, {type_}"
        if isinstance(node.shape, Unranked):
            sizes = self._shapes.ranked(node.shape, type_.sizes, message)
            return Stored(node.element, sizes, view(self._fusion.store([node])[0].tensor, sizes))
        self._shapes.require(len(node.shape) == len(type_.sizes))
        for have, want in zip(node.shape, type_.sizes, strict=False):
            if want is not None:
                self._shapes.equal(have, want)
        self._shapes.settle(message, node.shape)
        return node

    def _splat(self, op: Op, type_: TensorType) -> Node:
        return Splat(_signless(type_), tuple(type_.sizes or ()), op.attributes["number"].value)

    def _constant(self, op: Op, type_: TensorType) -> Node:
        sizes = tuple(type_.sizes or ())
        numbers = None
        if ELEMENTS[type_.element].kind == "i" and len(sizes) == 1 and (sizes[0] or 0) <= MAX_RANK:
            value = op.attributes["value"]
            numbers = tuple(integers(value)) if isinstance(value, front.ir.DenseIntElementsAttr) else None
        return Stored(type_.element, sizes, front.clone(op).results[0], numbers)

    def _map(self, op: Op, type_: TensorType, *operands: Node) -> Node:
        origin, exact = op.attributes["origin"].value, op.attributes["shapes"].value == "equal"
        problem = "do not match" if exact else "do not broadcast"
        shapes = [self._shapes.normal(operand.shape) for operand in operands]
        dims: list[Dims]
        if any(isinstance(shape, Unranked) for shape in shapes):
            message = f"{origin}: the shapes %s and %s {problem}"
            shape = functools.reduce(
                functools.partial(self._shapes.broadcast_unranked, message=message, exact=exact), shapes
            )
            # Only a buffer can be lined up with a rank that is not known yet.
            operands = tuple(self._stored_if_ranked(operand) for operand in operands)
            dims = [() if operand.shape == () else None for operand in operands]
        else:
            ranked = [shape for shape in shapes if isinstance(shape, tuple)]
            placed = [tuple(integers(each)) for each in op.attributes["dims"]] if "dims" in op.attributes else None
            shape, dims = self._ranked_result(ranked, placed, exact)
            shown = ranked[:SCRATCH_WORDS]
            self._shapes.settle(f"{origin}: the shapes {_listed(len(shown))} {problem}", *shown)

        element, body = _signless(type_), op.attributes["body"].value
        inputs = [(operands[index], dims[index]) for index in integers(op.attributes["reads"])]
        keeps_sizes = origin in _CONVERSIONS and {element, operands[0].element} <= set(_WIDE_INTEGERS)
        return self._fusion.apply(lambda fused: Applied(element, shape, body, fused, keeps_sizes), inputs)

    def _stored_if_ranked(self, node: Node) -> Node:
        is_inline = isinstance(node, Splat) or isinstance(node.shape, Unranked) or node.shape == ()
        return node if is_inline else self._fusion.store([node])[0]

    def _ranked_result(
        self, shapes: Sequence[Sizes], placed: Sequence[tuple[int, ...]] | None, exact: bool
    ) -> tuple[Shape, list[Dims]]:
        if placed is None:
            rank = max(map(len, shapes), default=0)
            placed = [tuple(range(rank - len(shape), rank)) for shape in shapes]
            self._shapes.require(not exact or all(len(shape) in (0, rank) for shape in shapes))
        along: dict[int, list[Any]] = {}
        for shape, dims in zip(shapes, placed, strict=True):
            for size, dimension in zip(shape, dims, strict=True):
                along.setdefault(dimension, []).append(size)
        along.pop(-1, None)
        combine = self._shapes.equal if exact else self._shapes.broadcast
        return tuple(functools.reduce(combine, along[dimension]) for dimension in range(len(along))), list(placed)

    def _result_sizes(self, type_: TensorType, vector: Node | None) -> Sizes:
        if vector is None:
            return tuple(type_.sizes or ())
        sizes = self._shapes.sizes(self._host_values.sizes(vector))
        for size in sizes:
            self._shapes.require(size >= 0 if isinstance(size, int) else front.compare("sge", size, 0))
        self._shapes.settle("the shape %s has a negative size", sizes)
        return sizes

    def _ranked_shape(self, node: Node) -> Sizes:
        assert isinstance(node.shape, tuple)
        return self._shapes.sizes(node.shape)

    def _rearranged(self, node: Node, shape: Sizes, dims: Sequence[int]) -> Node:
        return self._fusion.apply(lambda fused: Applied(node.element, shape, None, fused), [(node, tuple(dims))])

    def _broadcast(self, op: Op, type_: TensorType, node: Node, vector: Node | None = None) -> Node:
        sizes, shape = self._ranked_shape(node), self._result_sizes(type_, vector)
        dims = integers(op.attributes["dims"])
        for size, dimension in zip(sizes, dims, strict=True):
            self._shapes.fits(size, shape[dimension])
        self._shapes.settle("the shape %s does not broadcast to %s", sizes, shape)
        return self._rearranged(node, shape, dims)

    def _reshape(self, op: Op, type_: TensorType, node: Node, vector: Node | None = None) -> Node:
        sizes, shape = self._ranked_shape(node), self._result_sizes(type_, vector)
        wide = [dimension for dimension, size in enumerate(shape) if size != 1]
        if [size for size in sizes if size != 1] == [shape[dimension] for dimension in wide]:
            remaining = iter(wide)
            return self._rearranged(node, shape, [-1 if size == 1 else next(remaining) for size in sizes])
        self._shapes.equal(self._shapes.count(sizes), self._shapes.count(shape))
        self._shapes.settle("the shape %s cannot be reshaped to %s", sizes, shape)
        return Stored(node.element, shape, view(self._fusion.store([node])[0].tensor, shape))

    def _iota(self, op: Op, type_: TensorType, vector: Node | None = None) -> Node:
        return Counter("index", self._result_sizes(type_, vector), op.attributes["dimension"].value)

    def _size(self, op: Op, type_: TensorType, node: Node) -> Node:
        return HostSize("index", (), self._ranked_shape(node)[op.attributes["dimension"].value])

    def _pack(self, op: Op, type_: TensorType, *parts: Node) -> Node:
        items = [(part, index) for part in parts for index in indices_of(part)]
        return Packed(_signless(type_), (len(items),), items, op.location)

    def _pick(self, op: Op, type_: TensorType, vector: Node) -> Node:
        index = (op.attributes["position"].value,)
        if index not in indices_of(vector):
            raise Diagnostic(f"the index {index[0]} is out of range", "Count from 0.", op.location)
        return HostSize(vector.element, (), self._host_values.size(vector, index))

    def _assert(self, op: Op, condition: Node, *details: Node) -> None:
        """JAX's shape assertion, whose message has `{0}` for the first detail."""
        shown: list[Any] = []

        def placeholder(match: re.Match[str]) -> str:
            if int(match[1]) >= len(details) or len(shown) == SCRATCH_WORDS:
                return match[0]
            shown.append(as_value(self._host_values.size(details[int(match[1])], ())))
            return "%d"

        message = re.sub(r"\{(\d+)\}", placeholder, op.attributes["message"].value.replace("%", "%%"))
        self._host.check(as_element(self._host_values.size(condition, ()), "i1"), message, *shown)
