"""Finds the span of keys that a row sees, where a mask compares positions, as causal masks and windows do.

    key <= row + past  and  row - key < window        becomes        [row - window + 1, row + past + 1)

Each comparison must be signed, and one side must be the key, or its negative, plus anything that does not depend on the
key. The span is exact unless the program's own integers could wrap, which is tested at run time.
"""

from dataclasses import dataclass

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value, defining_op, producer_of, type_text
from workers.compiler.ir.integers import Bit, Int, Unsigned, all_of
from workers.compiler.kernels.body import Subgraph
from workers.compiler.schedules.gpu.attention.operands import Tile

# For each signed predicate of `arith.cmpi`: whether the left side is the larger one, and whether strictly so.
_ORDERS = {2: (False, True), 3: (False, False), 4: (True, True), 5: (True, False)}
# A number below the first bound cannot leave 32 bits if a key below it is added. The second stands for infinity.
_SMALL, _HUGE = 2**30, 2**40


@dataclass(frozen=True)
class Span:
    """The keys from `first` to before `end`. Neither is past the last key, and `first` may be the larger."""

    first: Unsigned
    end: Unsigned
    is_exact: Bit


@dataclass(frozen=True)
class _Bound:
    """The condition `larger - smaller >= margin`, whose left side grows by `slope` with each key."""

    larger: Value
    smaller: Value
    margin: int
    slope: int


class Spans:
    """Analyzes where `condition` equals `truth`. `span_of` may be called only if `is_understood`."""

    def __init__(self, tile: Tile, condition: Value, truth: bool) -> None:
        self._tile, self._varying = tile, tile.parts.dependents_of(tile.parts.key)
        self._bounds: list[_Bound] = []
        # These are the conditions on the row alone, each with the value that it must have.
        self._row_conditions: list[tuple[Value, bool]] = []
        self._linear: dict[Value, None] = {}
        self.is_understood = self._require(condition, truth)

    def _require(self, condition: Value, truth: bool) -> bool:
        if condition not in self._varying:
            self._row_conditions.append((condition, truth))
            return True
        op = producer_of(condition)
        if op.name == ("arith.andi" if truth else "arith.ori"):
            return all(self._require(each, truth) for each in op.operands)
        if op.name == "arith.xori" and (other := defining_op(op.operands[1])) and other.name == "arith.constant":
            return self._require(op.operands[0], truth != bool(other.attributes["value"].value))
        if op.name != "arith.cmpi" or op.attributes["predicate"].value not in _ORDERS:
            return False
        is_left_larger, is_strict = _ORDERS[op.attributes["predicate"].value]
        larger, smaller = op.operands if is_left_larger == truth else reversed(list(op.operands))
        rise, fall = self._slope(larger), self._slope(smaller)
        if rise is None or fall is None or abs(rise - fall) != 1:
            return False
        self._bounds.append(_Bound(larger, smaller, int(is_strict == truth), rise - fall))
        return True

    def _slope(self, value: Value) -> int | None:
        """Return by how much an integer grows with each key, if that is always 1, 0 or -1."""
        if value not in self._varying:
            return 0
        if type_text(value.type) not in ("index", "i32", "i64"):
            return None
        self._linear[value] = None
        if value == self._tile.parts.key:
            return 1
        op = producer_of(value)
        name = op.name.removeprefix("arith.")
        if name in ("extsi", "trunci", "index_cast") or (name == "index_castui" and str(op.operands[0].type) != "i32"):
            return self._slope(op.operands[0])
        if name not in ("addi", "subi"):
            return None
        left, right = map(self._slope, op.operands)
        if left is None or right is None:
            return None
        slope = left + right if name == "addi" else left - right
        return slope if abs(slope) <= 1 else None

    def span_of(self, row: Unsigned) -> Span:
        lanes, parts, keys = self._tile.lanes_in(row), self._tile.parts, Int(self._tile.keys.typed("i64"))
        lanes.values[parts.key] = Unsigned(0).value

        def emitted(value: Value) -> Value:
            return lanes.vectors(Subgraph([value], parts.score.blocks))[0]

        def at_first_key(value: Value) -> Int:
            is_narrow = type_text(value.type) not in ("index", "i64")
            wide = back.value("arith.extsi", [emitted(value)], "i64") if is_narrow else emitted(value)
            return Int(back.resize(wide, "i64")).clamped(-_HUGE, _HUGE)

        first, end = Int(back.constant(0)), keys
        for bound in self._bounds:
            excess = at_first_key(bound.larger) - at_first_key(bound.smaller) - bound.margin
            first, end = (first.at_least(0 - excess), end) if bound.slope > 0 else (first, end.at_most(excess + 1))
        for condition, truth in self._row_conditions:
            holds = Bit(emitted(condition)) if truth else ~Bit(emitted(condition))
            end = Int(holds.pick(end.value, back.constant(0)))
        is_exact = all_of(
            [keys < _SMALL, *((at_first_key(each) + _SMALL).is_within(2 * _SMALL) for each in self._linear)]
        )
        return Span(Unsigned(first.at_most(keys).typed("index")), Unsigned(end.at_least(0).typed("index")), is_exact)
