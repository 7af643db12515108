"""Lowers `gather`, and reads the tensor of start indices that it has in common with `scatter`."""

from collections.abc import Sequence

from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.flow import Values, if_else
from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.frontend.ops.movement.slices import check_slice_fits
from workers.compiler.frontend.ops.op import TensorOp
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Index, Int, product


class StartIndices:
    """A tensor that holds an index vector for each point of a batch.

    The vectors lie along `vector_dimension`. If that equals the rank, each is a single number.
    """

    def __init__(self, graph: GraphBuilder, node: Node, element: str, vector_dimension: int) -> None:
        self._graph, self._element, self._dimension = graph, element, vector_dimension
        self.node = graph.fusible(node, max_weight=8)
        self.sizes = sizes = graph.sizes(node)
        self._has_vectors = vector_dimension < len(sizes)
        self.vector_length = sizes[vector_dimension] if self._has_vectors else Int(1)
        self.batch_sizes = [*sizes[:vector_dimension], *sizes[vector_dimension + 1 :]]

    def pair_batching(self, operand_dims: Sequence[int], indices_dims: Sequence[int]) -> dict[int, int]:
        """Map each batching dimension of the operand to the dimension of the batch that it follows."""
        # The batch lacks the vectors' dimension, so the dimensions after that one move down.
        return {
            operand_dim: dim - 1 if dim > self._dimension else dim
            for operand_dim, dim in zip(operand_dims, indices_dims, strict=True)
        }

    def read(self, point: Index, component: int) -> Int:
        """Emit one component of the index vector at a point of the batch."""
        within_vector = [Int(component)] if self._has_vectors else []
        index = [*point[: self._dimension], *within_vector, *point[self._dimension :]]
        return self._graph.read_index(self.node, self._element, index)


def gather(op: TensorOp) -> list[Node]:
    """Split a result index into a batch point and an offset, and read the operand at the clamped start plus offset."""
    graph, numbers = op.graph, op.dimension_numbers("Gather", "dimension_numbers")
    node = graph.fusible(op.operands[0])
    starts, sizes = StartIndices(graph, op.operands[1], op.elements[1], numbers.index_vector_dim), graph.sizes(node)
    window = graph.host_integers(op.operands[2]) if op.operands[2:] else op.sizes("slice_sizes")
    batching = starts.pair_batching(numbers.operand_batching_dims, numbers.start_indices_batching_dims)
    for dim, batch_dim in batching.items():
        graph.require_equal(sizes[dim], starts.batch_sizes[batch_dim])
    graph.require_equal(starts.vector_length, Int(len(numbers.start_index_map)))
    graph.check(f"{op.name}: indices of shape %s do not suit %s", [], starts.sizes, sizes)
    check_slice_fits(op, window, sizes)

    # This maps each dimension of the operand that survives in the result to its dimension there.
    kept = [dim for dim in range(len(sizes)) if dim not in (*numbers.collapsed_slice_dims, *batching)]
    offset_dims = dict(zip(kept, numbers.offset_dims, strict=True))
    batch, lengths = iter(starts.batch_sizes), iter(window[dim] for dim in kept)
    rank = len(kept) + len(starts.batch_sizes)
    result_sizes = [next(lengths if dim in numbers.offset_dims else batch) for dim in range(rank)]

    def fetch(index: Index) -> Values:
        point = [coordinate for dim, coordinate in enumerate(index) if dim not in numbers.offset_dims]
        source = [
            index[offset_dims[dim]] if dim in offset_dims else point[batching[dim]] if dim in batching else Int(0)
            for dim in range(len(sizes))
        ]
        for component, dim in enumerate(numbers.start_index_map):
            # A collapsed dimension may have a slice size of 0, and one element is still read along it.
            source[dim] += starts.read(point, component).clamped(0, sizes[dim] - window[dim].at_least(1))
        return [graph.read(node, source)]

    def element_at(index: Index) -> Value:
        # A collapsed dimension may be empty while the result is not, and then there is nothing to read.
        has_elements = product(sizes[dim] for dim in numbers.collapsed_slice_dims) > 0
        (value,) = if_else(
            has_elements, [node.element], lambda: fetch(index), lambda: [graph.constant(0, op.elements[0])]
        )
        return value

    return [graph.indexed(node.element, result_sizes, [node, starts.node], element_at)]
