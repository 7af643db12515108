"""One block of a graph, as nodes that know what must run before them."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

from workers.compiler.frontend.tiers import PURE_OPS
from workers.compiler.ir.core import Block, Op, TensorType, Type, Value, captured_by, defining_op, ops_in, walk
from workers.compiler.ir.diagnostics import Diagnostic, position_of
from workers.compiler.ir.signature import checked_type
from workers.partitioning import islands

MAX_SUNK_ELEMENTS = 16
CONSTANT = "tf.Const"
# TensorFlow wraps most assertions in an If.
_GUARDS = ("tf.Assert", "tf.If")


@dataclass(eq=False)
class Tensor:
    value: Value
    # It may have a rank that the declared type lacks. None for a type that no kernel takes.
    type: TensorType | None
    # None for what comes from outside the block.
    producer: "Node | None"
    # The small constant that it is, of which each cluster gets a copy.
    constant: Op | None
    # The nodes that read it, and None for the block's terminator or another block.
    users: "list[Node | None]" = field(default_factory=list)


@dataclass(eq=False)
class Node:
    index: int
    # What stands in the block: the op, or its island.
    holder: Op
    op: Op
    operands: list[Tensor] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)
    # Its producers, and the ops that it must follow for their side effects.
    after: "list[Node]" = field(default_factory=list)
    before: "list[Node]" = field(default_factory=list)

    @functools.cached_property
    def name(self) -> str:
        return str(self.op.name)

    @functools.cached_property
    def device(self) -> str:
        return str(getattr(self.attribute("device"), "value", ""))

    @functools.cached_property
    def is_pure(self) -> bool:
        """Even an Identity reads a variable, if its operand is a reference."""
        return self.name in PURE_OPS and all(tensor.type for tensor in (*self.operands, *self.results))

    def attribute(self, name: str) -> Any:
        return self.op.attributes[name] if name in self.op.attributes else None  # noqa: SIM401


def place_of(op: Op) -> tuple[int, int] | None:
    position = position_of(op.location)
    return (position.line, position.column) if position and position.is_in_source else None


def read_block(block: Block) -> list[Node]:
    """Every op but the terminator, in order."""
    nodes = [Node(index, holder, islands.unwrapped(holder)) for index, holder in enumerate(ops_in(block)[:-1])]
    producers = {result: node for node in nodes for result in node.holder.results}
    inside = {op for node in nodes for op in (node.holder, *walk(node.holder))}

    @functools.cache
    def tensor_of(value: Value) -> Tensor:
        return Tensor(value, _kernel_type(value.type), producers.get(value), _small_constant(value))

    for node in nodes:
        node.operands = [tensor_of(value) for value in node.op.operands]
        node.results = [tensor_of(value) for value in list(node.holder.results)[: len(node.op.results)]]
        for value in (*node.holder.operands, *(captured_by(node.holder) if len(node.holder.regions) else ())):
            tensor_of(value).users.append(node)
            if producer := producers.get(value):
                _order(producer, node)
    for value in producers:
        if any(use.owner.operation not in inside for use in value.uses):
            tensor_of(value).users.append(None)
    _order_side_effects(nodes)
    return nodes


def _order(first: Node, second: Node) -> None:
    if first.index >= second.index:
        problem = f"'{second.name}' uses a value before it is defined"
        raise Diagnostic(problem, "Put each op after those that it uses.", second.op.location)
    first.before.append(second)
    second.after.append(first)


def _order_side_effects(nodes: list[Node]) -> None:
    """An assertion may guard any later op, so none moves ahead of it."""
    effect: Node | None = None
    guard: Node | None = None
    for node in nodes:
        if earlier := (guard if node.is_pure else effect):
            _order(earlier, node)
        if not node.is_pure:
            effect = node
            if any(op.name in _GUARDS for op in (node.op, *walk(node.op))):
                guard = node


@functools.cache
def _kernel_type(type_: Type) -> TensorType | None:
    try:
        tensor = checked_type(type_, None)
    except Diagnostic:
        return None
    return None if tensor.element == "index" else tensor


def _small_constant(value: Value) -> Op | None:
    holder = defining_op(value)
    if holder is None or (op := islands.unwrapped(holder)).name != CONSTANT or len(holder.operands):
        return None
    type_ = _kernel_type(value.type)
    if type_ is None or len(op.results) != 1 or len(op.operands):
        return None
    # The declared type may say less than the value's own. The bindings cannot hold a dense complex attribute.
    if "value" in op.attributes and not type_.element.startswith("complex"):
        type_ = _kernel_type(op.attributes["value"].type)
    if type_ is None or type_.sizes is None or None in type_.sizes:
        return None
    is_small = math.prod(size or 0 for size in type_.sizes) <= MAX_SUNK_ELEMENTS
    # A resource's data is not printed with its op.
    return op if is_small and "value = dense<" in op.get_asm(use_local_scope=True) else None
