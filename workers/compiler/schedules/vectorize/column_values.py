"""Tells which values in the body of a fused row reduction are equal, so that a schedule can compute each only once.

Each reduction is a pass over the row, and so is the epilogue. The body has a copy of the ops for each pass that needs
them. Here `x[k]` has three copies, and the exponential has two:

    top = max(x[k]);  total = sum(exp(x[k] - top));  out[k] = exp(x[k] - top) / total
"""

from collections.abc import Collection, Hashable, Sequence

from workers.compiler.ir.core import Block, Op, Value, captured_by, defining_op, ops_in
from workers.compiler.kernels.kernel import FusedRowReduction

_INDEX_CASTS = ("arith.index_cast", "arith.index_castui")
_COLUMN = 0


class ColumnValues:
    """Gives equal numbers to the values that are equal in one column. A value's number is above its inputs'."""

    def __init__(self, kernel: FusedRowReduction) -> None:
        body, last_loop = kernel.body, len(kernel.extents) - 1
        # The counters are the body's first arguments, since it has no inputs.
        counters = zip(body.block.arguments, kernel.counters, strict=False)
        columns = [*(value for value, loop in counters if loop == last_loop), *(at.counter for at in body.reductions)]
        self._numbers = dict.fromkeys(columns, _COLUMN)
        self._by_key: dict[Hashable, int] = {"column": _COLUMN}
        self._varying = {_COLUMN}
        self._inputs: dict[Value, Sequence[Value]] = {}
        self._number_block(body.block)

    def _number_block(self, block: Block) -> None:
        for op in ops_in(block):
            inner_blocks = [inner for region in op.regions for inner in region.blocks]
            for inner in inner_blocks:
                self._number_block(inner)
            inputs = [*op.operands, *captured_by(op)] if inner_blocks else list(op.operands)
            numbers = tuple(map(self.of, inputs))
            for position, result in enumerate(op.results):
                self._inputs[result] = inputs
                key = self._key(op, position, numbers, inner_blocks)
                self._numbers[result] = self._by_key.setdefault(key, len(self._by_key))
                if not self._varying.isdisjoint(numbers):
                    self._varying.add(self._numbers[result])

    def _key(self, op: Op, position: int, inputs: tuple[int, ...], inner_blocks: Sequence[Block]) -> Hashable:
        result = op.results[position]
        if op.name in _INDEX_CASTS and inputs == (_COLUMN,) and str(result.type) in ("index", "i64"):
            return "column"
        if op.name == "scf.if":
            return op.name, inputs[0], *(self.of(ops_in(side)[-1].operands[position]) for side in inner_blocks)
        if inner_blocks:
            # The result of a loop equals nothing else.
            return result
        return op.name, position, inputs, result.type, *(op.attributes[name] for name in op.attributes)

    def of(self, value: Value) -> int:
        if value not in self._numbers:
            self._numbers[value] = self._by_key.setdefault(value, len(self._by_key))
        return self._numbers[value]

    def varies(self, value: Value) -> bool:
        """Return whether a value changes along the row."""
        return self.of(value) in self._varying

    def inputs_of(self, value: Value) -> Sequence[Value]:
        """Return the operands of a value's op, and whatever the op's regions capture."""
        return self._inputs.get(value, ())

    def behind(self, roots: Sequence[Value], kept: Collection[int | None]) -> list[Value]:
        """List the values that change along the row and lead to these, inputs first, as far back as the kept ones."""
        found: dict[Value, None] = {}
        stack = list(roots)
        while stack:
            if (value := stack.pop()) not in found and self.varies(value):
                found[value] = None
                if self.of(value) not in kept:
                    stack += self.inputs_of(value)
        return sorted(found, key=self.of)


def op_name(value: Value) -> str:
    """Return the name of the op that computes a value, or "" for an argument."""
    op = defining_op(value)
    return "" if op is None else str(op.name)
