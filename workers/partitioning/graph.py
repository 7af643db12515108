"""Reads one block of a TensorFlow graph as `Node`s, which are linked by their data and their side effects."""

import functools
import math
from dataclasses import dataclass, field

from workers.compiler.frontend.tiers import PURE_OPS
from workers.compiler.ir.core import (
    Attribute,
    Block,
    Op,
    TensorType,
    Type,
    Value,
    captured_by,
    defining_op,
    ops_in,
    walk,
)
from workers.compiler.ir.diagnostics import Diagnostic, position_of
from workers.compiler.ir.signature import checked_type
from workers.partitioning import islands

# A constant of up to this many elements is sunk: each cluster that uses it gets a copy, in place of an argument.
MAX_SUNK_ELEMENTS = 16
CONSTANT = "tf.Const"
# TensorFlow wraps most assertions in an If.
_GUARDS = ("tf.Assert", "tf.If")


@dataclass(eq=False)
class Tensor:
    """A value that the block's ops read or produce."""

    value: Value
    # This is None for a type that no kernel takes. `ranks` may give it a rank that the declared type lacks.
    type: TensorType | None
    # A value from outside the block has no producer.
    producer: "Node | None"
    # If the value is a constant small enough to be sunk, this is its op. A larger constant has None, like any value.
    sinkable_constant: Op | None
    # Among the users, None stands for the block's terminator or an op of another block.
    users: "list[Node | None]" = field(default_factory=list)


@dataclass(eq=False)
class Node:
    """One op of the block. `index` is its position there."""

    index: int
    # This is what the block itself holds: the island around `op`, or else `op` itself.
    outer: Op
    op: Op
    operands: list[Tensor] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)
    # An op runs after the producers of its operands, and after the ops whose side effects it must follow. A node is
    # listed once for each such reason, so these may have duplicates.
    predecessors: "list[Node]" = field(default_factory=list)
    successors: "list[Node]" = field(default_factory=list)

    @functools.cached_property
    def name(self) -> str:
        return self.op.name

    @functools.cached_property
    def device(self) -> str:
        """The op's `device` attribute, or "" if it has none. Ops share a cluster only if these strings are equal."""
        return str(getattr(self.attribute("device"), "value", ""))

    @functools.cached_property
    def is_pure(self) -> bool:
        """Whether the op is known to have no side effects.

        Even an Identity has one if its operand refers to a variable, so any type that no kernel takes makes it impure.
        """
        return self.name in PURE_OPS and all(tensor.type for tensor in (*self.operands, *self.results))

    def attribute(self, name: str) -> Attribute | None:
        """Return one of the op's attributes, or None if it has none of that name."""
        return self.op.attributes[name] if name in self.op.attributes else None  # noqa: SIM401


def line_and_column(op: Op) -> tuple[int, int] | None:
    """Return where an op stands in the source text, if that is known."""
    position = position_of(op.location)
    return (position.line, position.column) if position and position.is_in_source else None


def read_block(block: Block) -> list[Node]:
    """Return a node for every op but the terminator, in order."""
    nodes = [Node(index, outer, islands.unwrapped(outer)) for index, outer in enumerate(ops_in(block)[:-1])]
    producers = {result: node for node in nodes for result in node.outer.results}
    inside = {op for node in nodes for op in (node.outer, *walk(node.outer))}

    @functools.cache
    def tensor_of(value: Value) -> Tensor:
        return Tensor(value, _kernel_type(value.type), producers.get(value), _small_constant(value))

    for node in nodes:
        node.operands = [tensor_of(value) for value in node.op.operands]
        # The graph uses the island's results, and the slice leaves out its control token.
        node.results = [tensor_of(value) for value in list(node.outer.results)[: len(node.op.results)]]
        # An island's operands are only control tokens. The data that its op reads is captured.
        captured = captured_by(node.outer) if len(node.outer.regions) else ()
        for value in (*node.outer.operands, *captured):
            tensor_of(value).users.append(node)
            if producer := producers.get(value):
                _order(producer, node)
    for value in producers:
        if any(use.owner.operation not in inside for use in value.uses):
            tensor_of(value).users.append(None)
    _order_side_effects(nodes)
    return nodes


def _order(first: Node, second: Node) -> None:
    """Record that `second` must run after `first`."""
    if first.index >= second.index:
        problem = f"'{second.name}' uses a value before it is defined"
        raise Diagnostic(problem, "Put each op after those that it uses.", second.op.location)
    first.successors.append(second)
    second.predecessors.append(first)


def _order_side_effects(nodes: list[Node]) -> None:
    """Chain the ops that have side effects, and keep every pure op behind the last assertion before it.

    An assertion may guard any later op, so none may move ahead of it.
    """
    last_effect: Node | None = None
    last_guard: Node | None = None
    for node in nodes:
        if earlier := (last_guard if node.is_pure else last_effect):
            _order(earlier, node)
        if not node.is_pure:
            last_effect = node
            if any(op.name in _GUARDS for op in (node.op, *walk(node.op))):
                last_guard = node


@functools.cache
def _kernel_type(type_: Type) -> TensorType | None:
    """Return a type as the compiler sees it, or None if no kernel takes it."""
    try:
        tensor = checked_type(type_, None)
    except Diagnostic:
        return None
    return None if tensor.element == "index" else tensor


def _small_constant(value: Value) -> Op | None:
    """Return the `tf.Const` that defines a value, if it is small and plain enough to copy into clusters."""
    outer = defining_op(value)
    # An island with operands waits for a control token, which a copy would not do.
    if outer is None or (op := islands.unwrapped(outer)).name != CONSTANT or len(outer.operands):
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
