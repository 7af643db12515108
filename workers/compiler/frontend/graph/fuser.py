"""What the front end needs from fusion, which sits above it. `fusion/grouping.py` implements this protocol.

The front end decides *when* a tensor must be in a buffer. The fuser decides *which kernels* put it there.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from workers.compiler.frontend.graph.flow import Combine
from workers.compiler.frontend.graph.nodes import Elementwise, Node, Stored
from workers.compiler.frontend.graph.shapes import Sizes
from workers.compiler.ir.core import Op, Value


@dataclass(frozen=True, eq=False)
class RowReductionSpec:
    """A commutative reduction over the last dimension of `sources`, with one scalar initial value for each."""

    sources: Sequence[Node]
    initial: Sequence[Node]
    combine: Combine


class Fuser(Protocol):
    def materialize(self, nodes: Sequence[Node], in_place: Collection[Node] = ()) -> list[Stored]:
        """Emit kernels that compute these nodes into buffers. A node that already has a buffer keeps it.

        The nodes in `in_place` may later be made to overwrite a donated argument, so they must not become a
        matmul's epilogue.
        """

    def latest(self, node: Node) -> Node:
        """Return the node's buffer if it has been materialized, and otherwise the node."""

    def replace(self, node: Node, equal: Node) -> None:
        """Make `latest` return another node with the same elements, which costs less to read."""

    def keep(self, node: Node, is_needed_again: Callable[[], bool]) -> None:
        """Have the first kernel that computes all of a node store it too, if it is then still needed by something."""

    def bounded(self, node: Elementwise) -> Elementwise:
        """Return an equivalent of a new node that fits in one kernel, materializing inputs until it does."""

    def reduce_rows(self, reduction: RowReductionSpec, sizes: Sizes, emit: Callable[[], Sequence[Value]]) -> list[Node]:
        """Return the results of a row reduction, which may fuse into the kernels that read them.

        `emit` emits the reduction on its own, and returns its buffers. It may be called as late as `finish`, or never.
        """

    def scope(self) -> AbstractContextManager[None]:
        """Enter a branch or a loop of the host program. Buffers that are filled inside it are forgotten after it."""

    def finish(self, function: Op) -> None:
        """Complete the host program, once every result has been materialized."""
