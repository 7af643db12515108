"""Turns the `farm` ops into a ranked program: shape checks for the host, and a `linalg.generic` for each kernel."""

import functools
import operator
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from workers.compiler.frontend.graph.host_calls import SCRATCH_WORDS, HostCalls, declare_support
from workers.compiler.frontend.graph.host_values import places_of
from workers.compiler.frontend.graph.nodes import (
    Applied,
    Counter,
    Dims,
    HostSize,
    Node,
    Splat,
    Stored,
    as_element,
    leaves_of,
)
from workers.compiler.frontend.graph.settings import SpecializeSettings
from workers.compiler.frontend.graph.settings import specialize_settings as specialize_settings
from workers.compiler.frontend.graph.shapes import Shape, Sizes, Unranked, as_value
from workers.compiler.frontend.graph.tensors import Tensors
from workers.compiler.frontend.graph.views import view
from workers.compiler.frontend.ops.movement import joined
from workers.compiler.frontend.ops.op import PREFIX, TensorOp
from workers.compiler.frontend.ops.table import LOWERINGS
from workers.compiler.fusion.generic import data_buffer
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import POINTER, Block, Op, TensorType, Value, body_of, integers, ops_in
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.host_interface import MAX_RANK
from workers.compiler.ir.integers import Int
from workers.compiler.ir.program import ENTRY, Program
from workers.compiler.ir.signature import Signature

_CONVERSIONS = ("convert", "index_cast", "index_castui", "Cast", "Identity", "StopGradient")
_WIDE_INTEGERS = {"i32", "i64", "index"}
# Enough for axes and shapes that a graph works out from constants.
_FOLDS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("add", "addi", "Add", "AddV2"), operator.add),
    **dict.fromkeys(("subtract", "subi", "Sub"), operator.sub),
    **dict.fromkeys(("multiply", "muli", "Mul"), operator.mul),
    **dict.fromkeys(("negate", "Neg"), operator.neg),
    **dict.fromkeys(("maximum", "Maximum"), max),
    **dict.fromkeys(("minimum", "Minimum"), min),
}
# Two of these with equal operands are still two.
_NOT_REPEATED = ("assert", "case", "custom_call", "if", "launch_func", "while")
# A value with several users that reads this many whole tensors is computed once, and not in each of their kernels.
_SHARED_READS = 3


def specialize(legalized: Program, settings: SpecializeSettings) -> Program:
    program = replace(legalized, module=front.copy_of(legalized.module))
    source, arguments = program.function, program.signature.arguments
    flattened = [TensorType(_signless(each), (None,) if each.sizes is None else each.sizes) for each in arguments]
    with front.at(body_of(program.module)), front.located(source.location):
        declare_support(front)
        function = front.function(ENTRY, [POINTER, *(f"memref<{each.body}>" for each in flattened)], public=True)
        state, *buffers = body_of(function).arguments
        with front.at(body_of(function)):
            tensors = Tensors(program.module, HostCalls(front, state), settings)
            results = _Specializer(tensors).run(source, buffers, program.signature)
        front.finish(function, results)
    for each in reversed(tensors.row_folds):
        each.settle()
    source.erase()
    return program


def _signless(type_: TensorType) -> str:
    return ELEMENTS[type_.element].signless


def _listed(count: int) -> str:
    return ", ".join(["%s"] * (count - 1)) + " and %s"


class _Specializer:
    def __init__(self, tensors: Tensors) -> None:
        self._t = tensors
        self._host, self._shapes, self._fusion = tensors.host, tensors.shapes, tensors.fusion
        self._nodes: dict[Value, Node] = {}
        self._handlers: dict[str, Callable[..., Node]] = {
            "arith.constant": self._constant,
            "farm.broadcast": self._broadcast,
            "farm.cast": lambda op, type_, node: node,
            "farm.data": self._data,
            "farm.iota": self._iota,
            "farm.map": self._map,
            "farm.pack": self._pack,
            "farm.pick": self._pick,
            "farm.reshape": self._reshape,
            "farm.size": self._size,
            "farm.splat": self._splat,
        }

    def run(self, source: Op, buffers: Sequence[Value], signature: Signature) -> list[Value]:
        block = body_of(source)
        arguments = [
            self._argument(number, TensorType.of(argument.type), buffer)
            for number, (argument, buffer) in enumerate(zip(block.arguments, buffers, strict=True))
        ]
        results = list(map(self._as_declared, self._block(block, arguments), signature.results))
        stored = self._fusion.store(results, in_place={results[each.result] for each in signature.donations})
        for number, node in enumerate(stored):
            self._host.call("set_result_shape", number, self._shapes.record(self._shapes.normal(node.shape)))
        return [node.buffer for node in stored]

    def _block(self, block: Block, arguments: Sequence[Node]) -> list[Node]:
        self._nodes.update(zip(block.arguments, arguments, strict=True))
        *ops, terminator = ops_in(block)
        for op in ops:
            identity = op if op.name.rpartition(".")[2] in _NOT_REPEATED else self._identity(op, {})
            if identity is op or identity not in self._t.seen:
                with front.located(op.location):
                    types = [TensorType.of(result.type) for result in op.results]
                    self._t.seen[identity] = list(map(self._as_declared, self._lower(op, types), types))
            self._nodes.update(zip(op.results, self._t.seen[identity], strict=True))
        return [self._nodes[value] for value in terminator.operands]

    def _identity(self, op: Op, inner: dict[Value, int]) -> Hashable:
        """Equal for ops that give equal results. `inner` numbers the values of the regions that it is in."""
        operands = tuple(inner[value] if value in inner else self._nodes[value] for value in op.operands)
        blocks = []
        for block in (block for region in op.regions for block in region.blocks):
            blocks.append(tuple(argument.type for argument in block.arguments))
            inner.update((argument, len(inner)) for argument in block.arguments)
            for nested in ops_in(block):
                blocks.append((self._identity(nested, inner),))
                inner.update((result, len(inner)) for result in nested.results)
        # The bindings cannot hold every constant's value.
        attributes = op if op.name == "arith.constant" else tuple((name, op.attributes[name]) for name in op.attributes)
        return op.name, attributes, operands, tuple(result.type for result in op.results), tuple(blocks)

    def _lower(self, op: Op, types: Sequence[TensorType]) -> Sequence[Node]:
        operands = [self._nodes[operand] for operand in op.operands]
        if op.name == "farm.assert":
            self._assert(op, *operands)
            return []
        if op.name in self._handlers:
            return [self._handlers[op.name](op, *types, *operands)]
        for value, node in zip(op.operands, operands, strict=True):
            if (
                len(list(value.uses)) > 1
                and sum(leaf.shape == node.shape != () for leaf, _ in leaves_of(node)) >= _SHARED_READS
            ):
                self._t.store(node)
        return LOWERINGS[op.name.removeprefix(PREFIX)](TensorOp(op, operands, self._t, self._nodes, self._block))

    def _argument(self, number: int, type_: TensorType, buffer: Value) -> Node:
        shape = Unranked(frozenset({number}), self._host.call("argument_shape", number))
        if type_.sizes is None:
            return Stored(_signless(type_), shape, buffer)
        message = f"argument {number} has shape %s, but the kernel takes {type_}"
        return Stored(_signless(type_), self._shapes.ranked(shape, type_.sizes, message), buffer)

    def _as_declared(self, node: Node, type_: TensorType) -> Node:
        """Hold a value to the type that the source gives it."""
        if type_.sizes is None:
            return node
        if isinstance(node.shape, Unranked):
            sizes = self._shapes.ranked(node.shape, type_.sizes, f"a value of shape %s does not fit its type, {type_}")
            return Stored(node.element, sizes, view(self._t.store(node).buffer, sizes))
        self._shapes.hold_to(node.shape, type_)
        return node

    def _splat(self, op: Op, type_: TensorType) -> Node:
        return Splat(_signless(type_), tuple(type_.sizes or ()), op.attributes["number"].value)

    def _constant(self, op: Op, type_: TensorType) -> Node:
        sizes = tuple(type_.sizes or ())
        numbers = None
        if ELEMENTS[type_.element].kind == "i" and len(sizes) == 1 and (sizes[0] or 0) <= MAX_RANK:
            value = op.attributes["value"]
            numbers = tuple(integers(value)) if isinstance(value, front.ir.DenseIntElementsAttr) else None
        buffer = front.value(
            "bufferization.to_buffer", front.clone(op).results, f"memref<{type_.body}>", read_only="unit"
        )
        return Stored(type_.element, sizes, buffer, numbers)

    def _data(self, op: Op, type_: TensorType) -> Node:
        sizes = tuple(type_.sizes or ())
        return Stored(_signless(type_), sizes, data_buffer(op.attributes["bytes"].value_bytes, _signless(type_), sizes))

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
        name = origin.partition(".")[2]
        is_of_sizes = {
            type_.element,
            *(TensorType.of(operand.type).element for operand in op.operands),
        } <= _WIDE_INTEGERS
        traits = (is_of_sizes and name in _CONVERSIONS, name in _CONVERSIONS, _FOLDS.get(name) if is_of_sizes else None)
        return self._fusion.apply(lambda fused: Applied(element, shape, body, fused, *traits), inputs)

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
        sizes = self._shapes.sizes(self._t.host_values.sizes(vector))
        for size in sizes:
            self._shapes.require(size >= 0 if isinstance(size, int) else front.compare("sge", size, 0))
        self._shapes.settle("the shape %s has a negative size", sizes)
        return sizes

    def _broadcast(self, op: Op, type_: TensorType, node: Node, vector: Node | None = None) -> Node:
        return self._t.broadcast(
            node, list(map(Int, self._result_sizes(type_, vector))), integers(op.attributes["dims"])
        )

    def _reshape(self, op: Op, type_: TensorType, node: Node, vector: Node | None = None) -> Node:
        return self._t.reshaped(node, list(map(Int, self._result_sizes(type_, vector))))

    def _iota(self, op: Op, type_: TensorType, vector: Node | None = None) -> Node:
        return Counter("index", self._result_sizes(type_, vector), op.attributes["dimension"].value)

    def _size(self, op: Op, type_: TensorType, node: Node) -> Node:
        return HostSize("index", (), self._t.host_values.length(self._t.sizes(node)[op.attributes["dimension"].value]))

    def _pack(self, op: Op, type_: TensorType, *scalars: Node) -> Node:
        if not scalars:
            return Splat(_signless(type_), (0,), "0")
        vector = joined(
            self._t, [self._t.rearranged(each, [Int(1)], []) for each in scalars], 0, "tensor.from_elements"
        )
        return self._t.reshaped(vector, list(map(Int, type_.sizes or ())))

    def _pick(self, op: Op, type_: TensorType, vector: Node) -> Node:
        position = op.attributes["position"].value
        if (position,) not in places_of(vector, self._shapes):
            raise Diagnostic(f"the index {position} is out of range", "Count from 0.", op.location)
        return self._t.moved(vector, [], lambda _: [Int(position)], is_static=True)

    def _assert(self, op: Op, condition: Node, *details: Node) -> None:
        """JAX's shape assertion, whose message has `{0}` for the first detail."""
        shown: list[Any] = []

        def placeholder(match: re.Match[str]) -> str:
            if int(match[1]) >= len(details) or len(shown) == SCRATCH_WORDS:
                return match[0]
            shown.append(as_value(self._t.host_values.size(details[int(match[1])], ())))
            return "%d"

        message = re.sub(r"\{(\d+)\}", placeholder, op.attributes["message"].value.replace("%", "%%"))
        self._host.check(as_element(self._t.host_values.size(condition, ()), "i1"), message, *shown)
