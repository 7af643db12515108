"""Lowers `gpu.launch_func`, the launch of a kernel that the user wrote, to `farm.launch`."""

from workers.compiler.frontend.graph.buffers import allocate
from workers.compiler.frontend.graph.nodes import Node, Stored
from workers.compiler.frontend.graph.origins import begin_nest, note_origin
from workers.compiler.frontend.graph.shapes import known_numbers
from workers.compiler.frontend.ops.op import TensorOp
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value, integer_array
from workers.compiler.ir.integers import product

_MAX_BLOCKS = 2**31 - 1


def launch_func(op: TensorOp) -> list[Node]:
    """Check the grid, and launch the kernel on buffers. The results are the new contents of those that it writes.

    The op's operands are three grid sizes, three block sizes, and then the kernel's arguments. Its attributes
    `written` and `scalars` list positions among those arguments.
    """
    graph, arguments = op.graph, list(op.operands[6:])
    sizes = [graph.host_integers(node)[0] for node in op.operands[:6]]
    grid, block = sizes[:3], sizes[3:]
    if not all(size.known is not None and size.known > 0 for size in block):
        raise op.error("has a block whose sizes are not positive constants", "Give each an `arith.constant`.")
    # The partial product is capped so that the whole one cannot overflow.
    block_count = (grid[0] * grid[1]).at_most(_MAX_BLOCKS + 1) * grid[2]
    in_range = [size.is_within(_MAX_BLOCKS + 1) for size in (*grid, block_count)]
    graph.check("the grid %s is negative or too large", in_range, grid)
    # The kernel writes into copies, since other ops may still read the old contents, and so may the caller.
    for number in op.integers("written"):
        old = graph.materialize(arguments[number])
        arguments[number] = new = Stored(old.element, old.shape, allocate(graph.shape(graph.sizes(old)), old.element))
        front.op("memref.copy", [old.buffer, new.buffer])

    def passed(number: int, node: Node) -> Value:
        """A scalar that only the device has is passed in a buffer, so that the host need not wait for it."""
        is_by_value = number in op.integers("scalars") and graph.host_values.is_on_host(node)
        return graph.host_integers(node)[0].value if is_by_value else graph.materialize(node).buffer

    threads_and_grid = [size.value for size in (product(sizes), *grid)]
    launch = front.op(
        "farm.launch",
        [*threads_and_grid, *(passed(number, node) for number, node in enumerate(arguments))],
        block=integer_array(known_numbers(block)),
        kernel=op.op.attributes["kernel"],
        arguments=op.op.attributes["arguments"],
    )
    begin_nest(launch)
    note_origin(front.location)
    return [arguments[number] for number in op.integers("written")]
