"""Shapes as values of the program: vectors of indices that live on the host, and may have a run-time length."""

from dataclasses import dataclass

from workers.compiler.frontend.graph.nodes import HostSize, Indexed, Node
from workers.compiler.frontend.graph.shape_records import rank_in
from workers.compiler.frontend.graph.shapes import Shape, Sizes, Unranked
from workers.compiler.frontend.graph.tensors import Tensors
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.host_interface import MAX_RANK
from workers.compiler.ir.integers import Index, Int


@dataclass(eq=False, kw_only=True)
class _OpenVector(Indexed):
    """A kernel has no room for every size that it might hold, so only the host can read it."""

    held: Unranked


def as_vector(shape: Shape) -> Node:
    if isinstance(shape, tuple):
        return _listed(shape)
    location = front.location

    def refuse(_: Index) -> Value:
        hint = "Use it in `shape` ops and reshapes, or `tensor.cast` it to a known length."
        raise Diagnostic("a shape of unknown rank cannot be used as a tensor", hint, location)

    return _OpenVector("index", (rank_in(shape.record).size,), refuse, (), held=shape)


def is_open(vector: Node) -> bool:
    return isinstance(vector, _OpenVector)


def shape_in(t: Tensors, vector: Node) -> Shape:
    if isinstance(vector, _OpenVector):
        return vector.held
    if len(sizes := t.shape(t.integers(vector))) > MAX_RANK:
        raise Diagnostic(f"this shape has rank {len(sizes)}", f"Use at most rank {MAX_RANK}.", front.location)
    return sizes


def _listed(sizes: Sizes) -> Node:
    elements = [HostSize("index", (), size) for size in sizes]

    def at(index: Index) -> Value:
        found = Int(0)
        for position, size in enumerate(sizes):
            found = index[0].equals(position).select(Int(size), found)
        return found.value

    return Indexed("index", (len(sizes),), at, elements, lambda place: (elements[place[0]], ()))
