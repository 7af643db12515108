"""Flattens StableHLO's tuples. During legalization a tuple is a Python tuple of values, so no op is emitted for it.

An argument of type `tuple<tensor<f32>, tuple<tensor<i32>>>` becomes two arguments, `%a` and `%b`, and stands for the
Python value `(%a, (%b,))`.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias, cast

from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Type, Value

# This is what replaces a value of the source. None replaces one that holds no data, such as a `!shape.witness`.
Legalized: TypeAlias = "Value | tuple[Legalized, ...] | None"


def flatten_types(types: Iterable[Type]) -> list[Type]:
    """Replace each tuple type with the types inside it, at any depth."""
    flat: list[Type] = []
    for type_ in types:
        members = _members(type_)
        flat += [type_] if members is None else flatten_types(members)
    return flat


def flatten(values: Iterable[Legalized]) -> list[Value]:
    """Replace each tuple with the values inside it, at any depth."""
    flat: list[Value] = []
    for value in values:
        flat += flatten(value) if isinstance(value, tuple) else [cast(Value, value)]
    return flat


def unflatten(types: Sequence[Type], flat: Iterable[Value]) -> list[Legalized]:
    """Undo `flatten`: group the values into one item for each of the types."""
    return list(_grouped(types, iter(flat)))


def _grouped(types: Sequence[Type], flat: Iterator[Value]) -> Iterator[Legalized]:
    for type_ in types:
        members = _members(type_)
        yield next(flat) if members is None else tuple(_grouped(members, flat))


def _members(type_: Type) -> list[Type] | None:
    """The types inside a tuple type, or None for any other type."""
    if not isinstance(type_, front.ir.TupleType):
        return None
    return [type_.get_type(index) for index in range(type_.num_types)]
