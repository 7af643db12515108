"""Converts between shapes and the vectors of `index` that stand for them in a program, as `shape.shape_of` gives.

Such a vector lives on the host. The vector of an unranked shape has a length that is known only at run time.
"""

from dataclasses import dataclass

from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.nodes import HostSize, Indexed, Node
from workers.compiler.frontend.graph.shapes import Shape, Sizes, Unranked
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.host_interface import MAX_RANK
from workers.compiler.ir.integers import Index, Int


@dataclass(eq=False, kw_only=True)
class UnrankedVector(Indexed):
    """The vector of an unranked shape. Only the host can read it: a kernel has no room for every size it may hold."""

    held: Unranked


def as_vector(shape: Shape) -> Node:
    """Return the vector whose elements are a shape's sizes."""
    if isinstance(shape, tuple):
        return _ranked_vector(shape)
    location = front.location

    def refuse(_: Index) -> Value:
        hint = "Use it in `shape` ops and reshapes, or `tensor.cast` it to a known length."
        raise Diagnostic("a shape of unknown rank cannot be used as a tensor", hint, location)

    rank = front.resize(front.load_word(shape.record, 0), "index")
    return UnrankedVector("index", (rank,), refuse, (), held=shape)


def shape_in(graph: GraphBuilder, vector: Node) -> Shape:
    """Return the shape whose sizes are a vector's elements."""
    if isinstance(vector, UnrankedVector):
        return vector.held
    if len(sizes := graph.shape(graph.host_integers(vector))) > MAX_RANK:
        raise Diagnostic(f"this shape has rank {len(sizes)}", f"Use at most rank {MAX_RANK}.", front.location)
    return sizes


def _ranked_vector(sizes: Sizes) -> Node:
    scalars = [HostSize("index", (), size) for size in sizes]

    def element_at(index: Index) -> Value:
        selected = Int(0)
        for position, size in enumerate(sizes):
            selected = index[0].equals(position).select(Int(size), selected)
        return selected.value

    return Indexed("index", (len(sizes),), element_at, scalars, lambda index: (scalars[index[0]], ()))
