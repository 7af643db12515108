"""Tuples exist only while a program is legalized, as Python's own."""

from collections.abc import Iterator, Sequence
from typing import Any

from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Type, Value


def _members(item: Any) -> Sequence[Any] | None:
    """What a tuple type or a tuple of values holds."""
    if isinstance(item, front.ir.TupleType):
        return [item.get_type(index) for index in range(item.num_types)]
    return item if isinstance(item, tuple) else None


def leaves(items: Sequence[Any]) -> Iterator[Any]:
    for item in items:
        members = _members(item)
        yield from [item] if members is None else leaves(members)


def regroup(type_: Type, flat: Iterator[Value]) -> Any:
    members = _members(type_)
    return next(flat) if members is None else tuple(regroup(member, flat) for member in members)
