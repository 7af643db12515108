"""Evaluates the ops of a dispatch on shapes symbolically, so that `shape_dispatch.py` can compare its branches.

A value of the source goes in, and a small frozen dataclass that says what it means comes out:

    %s = shape.shape_of %x             _ShapeOf({%x})
    %n = shape.num_elements %s         _CountOf({%x})
    %c = arith.cmpi eq, %n, %one       Condition({HasOneElement(%x)})

A group is the set of tensors whose shapes go into one `minimum_broadcast_shapes`. Its results are their merged shapes.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TypeAlias

from workers.compiler.frontend.scalar.hlo_ops import SCALAR_OPS
from workers.compiler.ir.core import Op, TensorType, Value, defining_op, integers

RESHAPES = ("mhlo.dynamic_reshape", "mhlo.reshape", "stablehlo.dynamic_reshape", "tensor.reshape")
_CONSTANTS = ("chlo.constant", "mhlo.constant", "stablehlo.constant")
# These are the predicates of `arith.cmpi`: eq; sle and ule; and sgt, sge, ugt and uge.
_EQUAL, _AT_MOST, _ABOVE = (0,), (3, 7), (4, 5, 8, 9)

Tensors: TypeAlias = frozenset[Value]


@dataclass(frozen=True)
class _ShapeOf:
    """The shape of one of these tensors. `shape.any` leaves open which."""

    tensors: Tensors


@dataclass(frozen=True)
class _CountOf:
    """The number of elements of one of these tensors."""

    tensors: Tensors


@dataclass(frozen=True)
class _Ones:
    """A constant shape whose sizes are all 1."""

    rank: int


@dataclass(frozen=True)
class MergedShape:
    """One tensor's merged shape, padded in front with ones up to `rank`. With the default of 0, it is not padded."""

    tensor: Value
    group: Tensors
    rank: int = 0


@dataclass(frozen=True)
class _MaxRank:
    """The highest rank among the merged shapes of `tensors`, which are some of the group."""

    tensors: Tensors
    group: Tensors


@dataclass(frozen=True)
class _Above:
    """A comparison that is true if `left` is the higher rank, and false if `right` is. A tie may go either way."""

    left: _MaxRank
    right: _MaxRank


@dataclass(frozen=True)
class HasOneElement:
    tensor: Value


@dataclass(frozen=True)
class SameShape:
    tensors: Tensors


@dataclass(frozen=True)
class RankAtMost:
    """The fact that no merged shape of the group has a higher rank than this."""

    group: Tensors
    rank: int


@dataclass(frozen=True)
class Condition:
    """A boolean that is true exactly when all of these facts hold."""

    facts: frozenset[HasOneElement | SameShape | RankAtMost]


@dataclass(frozen=True)
class Flat:
    """The layout of a vector that has as many elements as one of the tensors in `like`."""

    like: Tensors


@dataclass(frozen=True)
class Padded:
    """The layout in which a tensor has its own merged shape, padded to this rank."""

    group: Tensors
    rank: int


# None is the layout of a scalar.
Layout: TypeAlias = Flat | Padded | None


@dataclass(frozen=True)
class View:
    """A tensor that has been reshaped to a layout."""

    tensor: Value
    layout: Layout


@dataclass(frozen=True)
class SizesFor:
    """The shape operand with which a reshape gives this view."""

    view: View


@dataclass(frozen=True)
class Expression:
    """An elementwise computation. Two are equal if they apply the same ops to the same tensors, in any layout."""

    # Equal computations get the same number from their `Evaluator`.
    number: int
    views: frozenset[View] = field(compare=False)


class Evaluator:
    """Evaluates values on demand, and remembers the results."""

    def __init__(self) -> None:
        self._symbols: dict[Value, object] = {}
        self._numbers: dict[Hashable, int] = {}

    def evaluate(self, value: Value) -> object:
        """What the value means: one of this module's dataclasses, or an int for a constant index.

        Return None if it is not understood, as a block's argument is not. A reshape or an elementwise op whose type has
        a static size gives None too, since checking that size could fail.
        """
        if value not in self._symbols:
            op = defining_op(value) if hasattr(value, "result_number") else None
            self._symbols[value] = None if op is None else self._derive(op, value)
        return self._symbols[value]

    def expression(self, value: Value) -> Expression | None:
        """The value as an elementwise computation, or None if it is not one. A view is the simplest kind."""
        symbol = self.evaluate(value)
        if isinstance(symbol, View):
            return self._numbered(symbol.tensor, frozenset({symbol}))
        return symbol if isinstance(symbol, Expression) else None

    def _numbered(self, identity: Hashable, views: frozenset[View]) -> Expression:
        return Expression(self._numbers.setdefault(identity, len(self._numbers)), views)

    def _derive(self, op: Op, value: Value) -> object:
        type_ = TensorType.of(value.type)
        if op.name in _CONSTANTS and type_.sizes == ():
            # A constant is identified by its text, because the bindings cannot read a complex one.
            return self._numbered(op.get_asm(use_local_scope=True).partition(" = ")[2], frozenset())
        if op.name in RESHAPES:
            return self._view(op, type_)
        if op.name in SCALAR_OPS or op.name == "chlo.constant_like":
            return self._elementwise(op, type_)
        if op.name == "tensor.cast" and type_.sizes is None:
            return self.expression(op.operands[0])
        return self._shape_symbol(op, value, type_)

    def _view(self, op: Op, type_: TensorType) -> View | None:
        # Only `mhlo.reshape` has no shape operand, and it is understood only when it gives a scalar.
        tensor, *shape = op.operands
        if type_.sizes is None or any(size is not None for size in type_.sizes):
            return None
        match self.evaluate(shape[0]) if shape else _Ones(0):
            case _Ones(0) if not type_.sizes:
                return View(tensor, None)
            case Flat() as flat if len(type_.sizes) == 1:
                return View(tensor, flat)
            case SizesFor(View(viewed, Padded(_, rank)) as view) if viewed == tensor and len(type_.sizes) == rank:
                return view
        return None

    def _elementwise(self, op: Op, type_: TensorType) -> Expression | None:
        operands = [each for each in map(self.expression, op.operands) if each]
        # This has the set of tensors behind each operand. A constant has none, and fits any shape.
        sources = {frozenset(view.tensor for view in each.views) for each in operands} - {frozenset()}
        # An op that does not broadcast fails on unequal shapes, unless they all come from the same tensors.
        may_fail = len(sources) > 1 and not op.name.startswith("chlo.broadcast_")
        if may_fail or len(operands) < len(op.operands) or "broadcast_dimensions" in op.attributes:
            return None
        # The operands must be ranked, and the result must have the highest of their ranks and no static size.
        shapes = [TensorType.of(operand.type).sizes for operand in op.operands]
        if None in shapes or type_.sizes != (None,) * max(len(each or ()) for each in shapes):
            return None
        attributes = tuple((name, op.attributes[name]) for name in op.attributes)
        views = frozenset(view for each in operands for view in each.views)
        return self._numbered((op.name, attributes, type_.element, *operands), views)

    def _shape_symbol(self, op: Op, value: Value, type_: TensorType) -> object:
        if op.name == "shape.shape_of":
            return _ShapeOf(frozenset(op.operands)) if type_.sizes == (None,) else None
        if op.name == "shape.const_shape":
            sizes = integers(op.attributes["shape"])
            return _Ones(len(sizes)) if set(sizes) <= {1} else None
        if op.name == "arith.constant" and type_.element == "index":
            is_scalar = not hasattr(value.type, "has_rank")
            if is_scalar:
                return op.attributes["value"].value
            # An empty vector is the shape of a scalar.
            return _Ones(0) if type_.sizes == (0,) else None
        if not op.name.startswith(("arith.", "shape.", "tensor.", "mhlo.minimum_broadcast_shapes")):
            return None
        operands = [self.evaluate(operand) for operand in op.operands]
        shapes = [each.tensors for each in operands if isinstance(each, _ShapeOf)]
        if operands and len(shapes) == len(operands):
            return _of_shapes(op, value, type_, shapes)
        return _of_derived_values(op, type_, operands)


def _of_shapes(op: Op, value: Value, type_: TensorType, shapes: list[Tensors]) -> object:
    """Evaluate an op whose operands are all shapes of tensors."""
    tensors, each_is_one_tensor = frozenset().union(*shapes), all(len(each) == 1 for each in shapes)
    match op.name:
        case "shape.any" if type_.sizes == (None,):
            return _ShapeOf(tensors)
        case "shape.num_elements":
            return _CountOf(tensors)
        case "shape.shape_eq" if each_is_one_tensor:
            return Condition(frozenset({SameShape(tensors)}))
        case "mhlo.minimum_broadcast_shapes" if each_is_one_tensor and type_.sizes == (None,):
            return MergedShape(next(iter(shapes[value.result_number])), tensors)
    return None


def _of_derived_values(op: Op, type_: TensorType, operands: list[object]) -> object:
    """Evaluate an op on counts, merged shapes, ranks or conditions."""
    predicate = op.attributes["predicate"].value if op.name == "arith.cmpi" else None
    match op.name, *operands:
        case "tensor.from_elements", _CountOf(tensors):
            return Flat(tensors)
        case "shape.rank", MergedShape(tensor, group, 0):
            return _MaxRank(frozenset({tensor}), group)
        case "shape.broadcast", MergedShape(tensor, group, 0), _Ones(rank) if type_.sizes == (None,):
            return MergedShape(tensor, group, rank)
        case "tensor.cast", MergedShape(tensor, group, rank) if type_.sizes == (rank,):
            return SizesFor(View(tensor, Padded(group, rank)))
        case "arith.cmpi", _CountOf(tensors), 1 if predicate in _EQUAL and len(tensors) == 1:
            return Condition(frozenset({HasOneElement(*tensors)}))
        case "arith.cmpi", _MaxRank(tensors, group), int(rank) if predicate in _AT_MOST and tensors == group:
            return Condition(frozenset({RankAtMost(group, rank)})) if rank >= 0 else None
        case "arith.cmpi", _MaxRank() as left, _MaxRank() as right if predicate in _ABOVE:
            return _Above(left, right)
        case "arith.select", _Above(left, right), then, otherwise if (then, otherwise) == (left, right):
            return _larger(left, right)
        case "arith.maxsi" | "arith.maxui", _MaxRank() as left, _MaxRank() as right:
            return _larger(left, right)
        case "arith.andi", Condition(left), Condition(right):
            return Condition(left | right)
    return None


def _larger(left: _MaxRank, right: _MaxRank) -> _MaxRank | None:
    return _MaxRank(left.tensors | right.tensors, left.group) if left.group == right.group else None
