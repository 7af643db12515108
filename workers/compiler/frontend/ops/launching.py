"""A launch of a kernel that the user wrote."""

from workers.compiler.frontend.graph.nodes import Node, Stored
from workers.compiler.frontend.ops.op import TensorOp
from workers.compiler.fusion.generic import allocate
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value, integer_array
from workers.compiler.ir.integers import product

_MOST_BLOCKS = 2**31 - 1


def launch(op: TensorOp) -> list[Node]:
    t, operands = op.t, list(op.operands[6:])
    sizes = [t.integers(node)[0] for node in op.operands[:6]]
    grid, block = sizes[:3], sizes[3:]
    if not all(size.is_known and size.size > 0 for size in block):
        raise op.error("has a block whose sizes are not positive constants", "Give each an `arith.constant`.")
    blocks = (grid[0] * grid[1]).at_most(_MOST_BLOCKS + 1) * grid[2]
    t.check(
        "the grid %s is negative or too large", [size.is_within(_MOST_BLOCKS + 1) for size in (*grid, blocks)], grid
    )
    # It writes into copies, since others may still read what these held. The caller's arguments never change.
    for at in op.integers("written"):
        old = t.store(operands[at])
        operands[at] = new = Stored(old.element, old.shape, allocate(t.shape(t.sizes(old)), old.element))
        front.op("memref.copy", [old.buffer, new.buffer])

    def passed(at: int, node: Node) -> Value:
        is_word = at in op.integers("scalars") and t.host_values.is_on_host(node)
        return t.integers(node)[0].value if is_word else t.store(node).buffer

    words = [size.value for size in (product(sizes), *grid)]
    described = {name: op.op.attributes[name] for name in ("kernel", "arguments")}
    values = [passed(at, node) for at, node in enumerate(operands)]
    front.op("farm.launch", [*words, *values], block=integer_array([size.size for size in block]), **described)
    return [operands[at] for at in op.integers("written")]
