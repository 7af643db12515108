"""Extends the notation of `values` with branches, loops, records in memory and functions that run out of line.

    @routine
    def clear(start: Value, count: Value) -> None:          define void @"hopper clear"(i64 %p0, i64 %p1) noinline
        with each(count) as number:
            Place(start)[number].set(0)

Calling `clear` then emits a call. Every parameter and result is a 64-bit word, and so is every address. A routine is
part of the simulated hardware: the simulator does not check its accesses, and it cannot suspend its thread.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator

from workers.compiler.backends.emulation import values
from workers.compiler.backends.emulation.values import U64, Operand, Type, Value, constant, emit, emit_line

_ROUTINES: list["routine"] = []
_TEXTS: dict[str, str] = {}


def word(operand: Operand) -> Value:
    return constant(U64, 0).like(operand)


def nonzero(operand: Value) -> Value:
    return operand.compare("ne", 0)


def as_pointer(address: Value) -> Value:
    return emit(values.pointer(0), f"inttoptr {address} to ptr")


class routine:
    """Makes a Python function that emits code into an LLVM function. Its annotation says whether it has a result."""

    def __init__(self, body: Callable[..., Value | None]) -> None:
        self._body, self._signature = body, inspect.signature(body)
        self._name = f"hopper {body.__name__}"
        self._has_result = self._signature.return_annotation is not None
        _ROUTINES.append(self)

    def __call__(self, *arguments: Operand) -> Value:
        """Emit a call, and return its result, which is 0 if the routine has none."""
        if self._has_result:
            return values.call(self._name, U64, *map(word, arguments))
        values.call_void(self._name, *map(word, arguments))
        return word(0)

    @property
    def address(self) -> Value:
        return Value(U64, f'ptrtoint (ptr @"{self._name}" to i64)')

    def definition(self) -> str:
        def body(*arguments: Value) -> list[Value]:
            result = self._body(*arguments)
            return [] if result is None else [word(result)]

        return values.define(self._name, [U64] * len(self._signature.parameters), body, "noinline")


@functools.cache
def definitions() -> str:
    """Return the LLVM IR of every routine, and of their strings. LLVM drops those that a kernel does not reach."""
    functions = [each.definition() for each in _ROUTINES]
    strings = [f'{name} = private constant [{len(text) + 1} x i8] c"{text}\\00"' for text, name in _TEXTS.items()]
    return "\n".join([*functions, *strings])


def string(text: str) -> Value:
    """Return the address of a C string. Only a routine may call this."""
    return Value(U64, f"ptrtoint (ptr {_TEXTS.setdefault(text, f'@hopper.text{len(_TEXTS)}')} to i64)")


def _label() -> str:
    """Return a new name, by way of an instruction that does nothing."""
    return f"at{emit(U64, 'add i64 0, 0').name[1:]}"


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    """Emit the body so that it runs only if a condition, or a word, is not zero."""
    name = _label()
    emit_line(f"br {nonzero(condition)}, label %{name}, label %{name}.end\n{name}:")
    yield
    emit_line(f"br label %{name}.end\n{name}.end:")


@contextlib.contextmanager
def loop(first: Operand, goes_on: Callable[[Value], Value], step: Callable[[Value], Value]) -> Iterator[Value]:
    """Emit C's `for (x = first; goes_on(x); x = step(x))`."""
    name, start = _label(), word(first)
    emit_line(f"br label %{name}.start\n{name}.start:\nbr label %{name}\n{name}:")
    current = emit(U64, f"phi i64 [{start.name}, %{name}.start], [%{name}.next, %{name}.again]")
    emit_line(f"br {goes_on(current)}, label %{name}.body, label %{name}.end\n{name}.body:")
    yield current
    emit_line(f"%{name}.next = add {step(current)}, 0")
    emit_line(f"br label %{name}.again\n{name}.again:\nbr label %{name}\n{name}.end:")


def each(end: Operand, start: Operand = 0) -> contextlib.AbstractContextManager[Value]:
    """Emit a loop over the numbers from `start` up to `end`."""
    return loop(start, lambda number: number < end, lambda number: number + 1)


def leave(result: "Operand | None" = None) -> None:
    """Return from the routine."""
    name = _label()
    emit_line(f"ret {'void' if result is None else word(result)}\n{name}:")


class Place:
    """A number in this process's memory, or the first of an array of them."""

    def __init__(self, address: Value, type_: Type = U64) -> None:
        self.address, self._type = address, type_

    def __getitem__(self, index: Operand) -> "Place":
        return Place(self.address + word(index) * (self._type.bits // 8), self._type)

    def get(self) -> Value:
        return emit(self._type, f"load {self._type.llvm}, {as_pointer(self.address)}, align 1")

    def set(self, value: Operand) -> None:
        emit_line(f"store {constant(self._type, 0).like(value)}, {as_pointer(self.address)}, align 1")

    def add(self, amount: Operand) -> None:
        self.set(self.get() + amount)

    def raise_to(self, least: Operand) -> None:
        self.set(self.get().maximum(least))


class Record:
    """A structure at an address. A subclass lists its `Field`s, which lie one after another."""

    size = 0

    def __init__(self, address: Value) -> None:
        self.address = address


class Field:
    """A number in a `Record`, or an array of `count` of them."""

    def __init__(self, count: int = 1, type_: Type = U64) -> None:
        self._bytes, self._type = count * type_.bits // 8, type_

    def __set_name__(self, owner: type[Record], name: str) -> None:
        self._offset = owner.size
        owner.size += self._bytes

    def __get__(self, record: Record, owner: type[Record]) -> Place:
        return Place(record.address + self._offset, self._type)


def copy(target: Value, source: Value, size: Operand) -> None:
    values.call_void("llvm.memcpy", as_pointer(target), as_pointer(source), word(size), constant(values.BOOL, 0))
