"""What the values in a dispatch on shapes mean, in terms that can be compared across its branches."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from workers.compiler.frontend.scalar.hlo_ops import SCALAR_OPS
from workers.compiler.ir.core import Op, TensorType, Value, defining_op, integers

RESHAPES = ("mhlo.dynamic_reshape", "mhlo.reshape", "stablehlo.dynamic_reshape", "tensor.reshape")
_CONSTANTS = ("chlo.constant", "mhlo.constant", "stablehlo.constant")
# Of `arith.cmpi`: eq; sle and ule; sgt, sge, ugt and uge.
_EQUAL, _AT_MOST, _ABOVE = (0,), (3, 7), (4, 5, 8, 9)

Tensors: TypeAlias = frozenset[Value]


@dataclass(frozen=True)
class _ShapeOf:
    """The shape of any one of these."""

    tensors: Tensors


@dataclass(frozen=True)
class _CountOf:
    tensors: Tensors


@dataclass(frozen=True)
class _Ones:
    rank: int


@dataclass(frozen=True)
class Merged:
    """One tensor's result of `minimum_broadcast_shapes` on a group, with ones in front up to a rank."""

    tensor: Value
    group: Tensors
    rank: int = 0


@dataclass(frozen=True)
class _MaxRank:
    """Of the merged shapes of some of a group."""

    tensors: Tensors
    group: Tensors


@dataclass(frozen=True)
class _Above:
    left: _MaxRank
    right: _MaxRank


@dataclass(frozen=True)
class Single:
    tensor: Value


@dataclass(frozen=True)
class Equal:
    tensors: Tensors


@dataclass(frozen=True)
class RankAtMost:
    group: Tensors
    rank: int


@dataclass(frozen=True)
class Known:
    """A condition that is true exactly when all of these are."""

    facts: frozenset[Any]


@dataclass(frozen=True)
class Flat:
    """One dimension, for as many elements as any one of these has."""

    like: Tensors


@dataclass(frozen=True)
class Padded:
    """The tensor's own merged shape, at this rank."""

    group: Tensors
    rank: int


# None for rank 0.
Layout: TypeAlias = Flat | Padded | None


@dataclass(frozen=True)
class View:
    tensor: Value
    layout: Layout


@dataclass(frozen=True)
class SizesFor:
    view: View


@dataclass(frozen=True)
class Expression:
    """Equal for equal elementwise computations, however they view their tensors."""

    number: int
    views: frozenset[View] = field(compare=False)


class Terms:
    def __init__(self) -> None:
        self._terms: dict[Value, Any] = {}
        self._numbers: dict[Hashable, int] = {}

    def of(self, value: Value) -> Any:
        """None for a value that is not understood, or that is checked against a static size."""
        if value not in self._terms:
            op = defining_op(value) if hasattr(value, "result_number") else None
            self._terms[value] = None if op is None else self._derive(op, value)
        return self._terms[value]

    def expression(self, value: Value) -> Expression | None:
        term = self.of(value)
        if isinstance(term, View):
            return self._numbered(term.tensor, frozenset({term}))
        return term if isinstance(term, Expression) else None

    def _numbered(self, identity: Hashable, views: frozenset[View]) -> Expression:
        return Expression(self._numbers.setdefault(identity, len(self._numbers)), views)

    def _derive(self, op: Op, value: Value) -> Any:
        type_ = TensorType.of(value.type)
        if op.name in _CONSTANTS and type_.sizes == ():
            # The bindings cannot hold every constant's value.
            return self._numbered(op.get_asm(use_local_scope=True).partition(" = ")[2], frozenset())
        if op.name in RESHAPES:
            return self._view(op, type_)
        if op.name in SCALAR_OPS or op.name == "chlo.constant_like":
            return self._elementwise(op, type_)
        if op.name == "tensor.cast" and type_.sizes is None:
            return self.expression(op.operands[0])
        return self._about_shapes(op, value, type_)

    def _view(self, op: Op, type_: TensorType) -> View | None:
        tensor, *given = op.operands
        if type_.sizes is None or any(size is not None for size in type_.sizes):
            return None
        match self.of(given[0]) if given else _Ones(0):
            case _Ones(0) if not type_.sizes:
                return View(tensor, None)
            case Flat() as flat if len(type_.sizes) == 1:
                return View(tensor, flat)
            case SizesFor(View(own, Padded(_, rank)) as view) if own == tensor and len(type_.sizes) == rank:
                return view
        return None

    def _elementwise(self, op: Op, type_: TensorType) -> Expression | None:
        operands = [each for each in map(self.expression, op.operands) if each]
        reads = {frozenset(view.tensor for view in each.views) for each in operands} - {frozenset()}
        # An op that does not broadcast is safe on operands whose shapes come from the same tensors.
        may_fail = len(reads) > 1 and not op.name.startswith("chlo.broadcast_")
        if may_fail or len(operands) < len(op.operands) or "broadcast_dimensions" in op.attributes:
            return None
        ranks = [TensorType.of(operand.type).sizes for operand in op.operands]
        if None in ranks or type_.sizes != (None,) * max(len(each or ()) for each in ranks):
            return None
        attributes = tuple((name, op.attributes[name]) for name in op.attributes)
        views = frozenset(view for each in operands for view in each.views)
        return self._numbered((op.name, attributes, type_.element, *operands), views)

    def _about_shapes(self, op: Op, value: Value, type_: TensorType) -> Any:
        if op.name == "shape.shape_of":
            return _ShapeOf(frozenset(op.operands)) if type_.sizes == (None,) else None
        if op.name == "shape.const_shape":
            sizes = integers(op.attributes["shape"])
            return _Ones(len(sizes)) if set(sizes) <= {1} else None
        if op.name == "arith.constant" and type_.element == "index":
            is_scalar = not hasattr(value.type, "has_rank")
            return op.attributes["value"].value if is_scalar else _Ones(0) if type_.sizes == (0,) else None
        if not op.name.startswith(("arith.", "shape.", "tensor.", "mhlo.minimum_broadcast_shapes")):
            return None
        operands = [self.of(operand) for operand in op.operands]
        if operands and all(isinstance(each, _ShapeOf) for each in operands):
            return _of_shapes(op, value, type_, [each.tensors for each in operands])
        return _of_merged_shapes(op, type_, operands)


def _of_shapes(op: Op, value: Value, type_: TensorType, shapes: list[Tensors]) -> Any:
    tensors, are_exact = frozenset().union(*shapes), all(len(each) == 1 for each in shapes)
    match op.name:
        case "shape.any" if type_.sizes == (None,):
            return _ShapeOf(tensors)
        case "shape.num_elements":
            return _CountOf(tensors)
        case "shape.shape_eq" if are_exact:
            return Known(frozenset({Equal(tensors)}))
        case "mhlo.minimum_broadcast_shapes" if are_exact and type_.sizes == (None,):
            return Merged(next(iter(shapes[value.result_number])), tensors)
    return None


def _of_merged_shapes(op: Op, type_: TensorType, operands: list[Any]) -> Any:
    predicate = op.attributes["predicate"].value if op.name == "arith.cmpi" else None
    match op.name, *operands:
        case "tensor.from_elements", _CountOf(tensors):
            return Flat(tensors)
        case "shape.rank", Merged(tensor, group, 0):
            return _MaxRank(frozenset({tensor}), group)
        case "shape.broadcast", Merged(tensor, group, 0), _Ones(rank) if type_.sizes == (None,):
            return Merged(tensor, group, rank)
        case "tensor.cast", Merged(tensor, group, rank) if type_.sizes == (rank,):
            return SizesFor(View(tensor, Padded(group, rank)))
        case "arith.cmpi", _CountOf(tensors), 1 if predicate in _EQUAL and len(tensors) == 1:
            return Known(frozenset({Single(*tensors)}))
        case "arith.cmpi", _MaxRank(tensors, group), int(rank) if predicate in _AT_MOST and tensors == group:
            return Known(frozenset({RankAtMost(group, rank)})) if rank >= 0 else None
        case "arith.cmpi", _MaxRank() as left, _MaxRank() as right if predicate in _ABOVE:
            return _Above(left, right)
        case "arith.select", _Above(left, right), then, otherwise if (then, otherwise) == (left, right):
            return _larger(left, right)
        case "arith.maxsi" | "arith.maxui", _MaxRank() as left, _MaxRank() as right:
            return _larger(left, right)
        case "arith.andi", Known(left), Known(right):
            return Known(left | right)
    return None


def _larger(left: _MaxRank, right: _MaxRank) -> _MaxRank | None:
    return _MaxRank(left.tensors | right.tensors, left.group) if left.group == right.group else None
