"""Writes the StableHLO module for a functional ATen graph: `main`, its checks of sizes, and how to call it.

`farm/runtime/module_calls.py` says how the tensors that a module writes become arguments and results of `main`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch
from torch.fx import Node

from farm.errors import CompileError
from farm.frontends import stablehlo as hlo
from farm.frontends.pytorch import ops
from farm.frontends.pytorch.conversions import allows_tf32
from farm.runtime.module_calls import ModuleConvention
from farm.runtime.structure import Structure


@dataclass(frozen=True)
class Entry:
    """What each placeholder and each output of a graph is to the compiled program."""

    graph: torch.fx.GraphModule
    # The caller passes these placeholders, in this order. The structure's parameters have a leaf for each.
    arguments: Sequence[Node]
    # These are the positions among the graph's outputs of what the caller gets, with a leaf in the structure for each.
    results: Sequence[int]
    structure: Structure
    # This maps each placeholder that is written to the position of the output that is its new value.
    updates: Mapping[Node, int]
    # These are the names of the module's own tensors. One that is written becomes the program's state.
    weights: Mapping[Node, str] = field(default_factory=dict)
    # These placeholders have values that are part of the code.
    constants: Mapping[Node, Any] = field(default_factory=dict)
    # This maps a position in `results` to a written placeholder, if the module returns that very tensor there.
    returned_inputs: Mapping[int, Node] = field(default_factory=dict)
    ranges: Mapping[hlo.Size, hlo.Range] = field(default_factory=dict)
    # The graph is right only for sizes that meet these conditions, each of which comes with its text for a message.
    guards: Mapping[sympy.Basic, str] = field(default_factory=dict)


def stablehlo_of(entry: Entry, label: str) -> str:
    try:
        with hlo.Module(allows_tf32=allows_tf32()) as module:
            return _finish(module, entry, _declare(module, entry))
    except hlo.Unsupported as error:
        raise CompileError(f"{label} cannot be converted: {error}") from None


def _state(entry: Entry) -> dict[Node, str]:
    return {node: name for node, name in entry.weights.items() if node in entry.updates}


def _declare(module: hlo.Module, entry: Entry) -> dict[Node, hlo.Tensor]:
    """Declare the arguments of `main`, and check their sizes."""
    names = dict(zip(entry.arguments, entry.structure.argument_names, strict=True)) | _state(entry)
    declared = [hlo.Argument(name, *_type_of(node)) for node, name in names.items()]
    arguments = dict(zip(names, module.arguments(declared, entry.ranges), strict=True))
    for node, scalar in arguments.items():
        if isinstance(node.meta["val"], torch.SymInt):
            _bind_integer(scalar, ops.size_of(node.meta["val"]), f"the argument '{hlo.plain(names[node])}'", entry)
    for condition, text in entry.guards.items():
        if all(map(hlo.is_bound, condition.free_symbols)):
            hlo.check(condition, f"the model was exported for sizes with {hlo.plain(text)}, and these are not such")
    return arguments


def _bind_integer(scalar: hlo.Tensor, size: hlo.Size, subject: str, entry: Entry) -> None:
    if not isinstance(size, sympy.Symbol) or hlo.is_bound(size):
        hlo.check(hlo.equal(scalar, size), f"{subject} is {{0}}, and must be {{1}}", scalar, size)
        return
    hlo.size_from(scalar, size)
    if range_ := entry.ranges.get(size):
        holds = scalar >= range_.low if range_.high is None else (scalar >= range_.low) & (scalar <= range_.high)
        hlo.check(holds, f"{subject} is {{0}}, and must be {range_}", scalar)


def _finish(module: hlo.Module, entry: Entry, arguments: Mapping[Node, hlo.Tensor]) -> str:
    """Translate the graph, and return the module's text."""
    weights = {
        node: hlo.weight(name, *_type_of(node)) for node, name in entry.weights.items() if is_needed(node, entry)
    }
    values = {**entry.constants, **weights, **arguments}
    placeholders = entry.graph.graph.find_nodes(op="placeholder")
    outputs = ops.translate(entry.graph, [values.get(node) for node in placeholders])
    nodes = entry.graph.graph.output_node().args[0]

    # A tensor that the module both writes and returns is one result, since a second would be a copy.
    positions, donated = list(entry.results), {node: result for result, node in entry.returned_inputs.items()}
    for node, position in entry.updates.items():
        if node not in donated:
            donated[node] = len(positions)
            positions.append(position)
    results = [_as_tensor(outputs[position], nodes[position]) for position in positions]
    for node, result in donated.items():
        results[result] = hlo.with_shape(results[result].astype(arguments[node].dtype), arguments[node].shape)

    numbers = [at for at, position in enumerate(entry.results) if not _is_tensor(nodes[position])]
    convention = ModuleConvention(tuple(_state(entry).values()), len(positions) - len(entry.results), tuple(numbers))
    return module.text(
        results,
        donated={arguments[node]: result for node, result in donated.items()},
        attributes={"farm.structure": replace(entry.structure, module=convention).text()},
        kept=[weights[node] for node in _state(entry)],
    )


def is_needed(node: Node, entry: Entry) -> bool:
    """Whether the built program holds a weight. One that is written holds the state's initial values."""
    return bool(node.users) or node in entry.updates


def _example(node: Any) -> Any:
    """Return PyTorch's example of a node's value. An output whose size became known is a number, and not a node."""
    return node.meta["val"] if isinstance(node, Node) else node


def _is_tensor(node: Node) -> bool:
    return isinstance(_example(node), torch.Tensor)


def _type_of(node: Node) -> tuple[hlo.DType, hlo.Shape]:
    """Return the dtype and the shape of a node's value. A Python number is a scalar."""
    if _is_tensor(node):
        return ops.dtype_of(node.meta["val"].dtype), ops.shape_of(node.meta["val"])
    if isinstance(_example(node), bool | torch.SymBool):
        return hlo.BOOL, ()
    return hlo.I64 if isinstance(_example(node), int | torch.SymInt) else hlo.F64, ()


def _as_tensor(value: Any, node: Node) -> hlo.Tensor:
    return value if isinstance(value, hlo.Tensor) else hlo.constant(value, _type_of(node)[0])
