"""The body of a `linalg.generic` as a function of stored values. Equal bodies are one function."""

from collections.abc import Sequence
from dataclasses import dataclass

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, Value, body_of, captured_by, defining_op, replace, walk
from workers.compiler.ir.elements import ELEMENTS, Element
from workers.compiler.kernels.kernel import GLOBAL_POINTER, Form

# Instructions that an op turns into, roughly. Trigonometry carries a slow path for huge arguments.
_COSTS = {
    **dict.fromkeys(("math.sin", "math.cos", "math.tan", "math.powf", "arith.remf", "scf.while"), 150),
    "scf.for": 1000,
    "farm.load": 16,
    **dict.fromkeys(("arith.divsi", "arith.divui", "arith.remsi", "arith.remui"), 30),
    **dict.fromkeys(("arith.divf", "math.sqrt"), 12),
    **dict.fromkeys(("math.absf", "math.copysign", "math.ceil", "math.floor", "math.roundeven", "math.rsqrt"), 1),
    "arith.constant": 0,
}
_LIBRARY_CALL_COST = 25


@dataclass(frozen=True)
class Body:
    name: str
    cost: int
    counters: tuple[int, ...]
    # The host program's values that it takes.
    scalars: Sequence[Value]
    tables: Sequence[Value]
    form: Form
    team: int


class Bodies:
    def __init__(self, stem: str) -> None:
        self.module = back.module()
        self._stem = stem
        self._names: dict[str, str] = {}

    def define(self, generic: Op, inputs: Sequence[Value]) -> Body:
        ops = list(walk(generic))
        counters = [op for op in ops if op.name == "linalg.index"]
        captured = captured_by(generic)
        constants = [value for value in captured if (op := defining_op(value)) and op.name.endswith(".constant")]
        tables = [value for value in captured if isinstance(value.type, back.ir.MemRefType)]
        scalars = [value for value in captured if value not in constants and value not in tables]
        words = [*(counter.results[0] for counter in counters), *scalars]
        elements = [ELEMENTS[str(value.type)] for value in inputs]
        stored = [element.stored_as for element in elements for _ in range(element.lanes)]

        with back.at(body_of(self.module)):
            function = back.function("body", [*stored, *["i64"] * len(words), *[GLOBAL_POINTER] * len(tables)])
        parameters = iter(body_of(function).arguments)
        with back.at(body_of(function)):
            values = {value: back.clone(defining_op(value)).results[0] for value in constants}
            for value, element in zip(inputs, elements, strict=True):
                values[value] = from_lanes([next(parameters) for _ in range(element.lanes)], element)
            values.update((word, back.resize(next(parameters), word.type)) for word in words)
            values.update((table, next(parameters)) for table in tables)
            lanes = [lane for result in back.clone_block(body_of(generic), values) for lane in to_lanes(result)]
        back.finish(function, lanes)
        if tables:
            _lower_loads(function)
        cost = sum(_COSTS.get(op.name, _LIBRARY_CALL_COST if op.name.startswith("math.") else 1) for op in ops)
        dimensions = tuple(counter.attributes["dim"].value for counter in counters)
        form, team = (generic.attributes[f"farm.{name}"].value for name in ("form", "team"))
        return Body(self._name(function), cost, dimensions, scalars, tables, form, team)

    def _name(self, function: Op) -> str:
        text = function.get_asm(use_local_scope=True, assume_verified=True)
        if text in self._names:
            function.erase()
        else:
            self._names[text] = f"{self._stem}_element_{len(self._names)}"
            function.attributes["sym_name"] = back.string(self._names[text])
        return self._names[text]


def _lower_loads(function: Op) -> None:
    for op in [op for op in walk(function) if op.name == "farm.load"]:
        element = ELEMENTS[str(op.results[0].type)]
        with back.at(op):
            replace(op, [from_lanes(_load(element, *op.operands), element)])


def _load(element: Element, table: Value, position: Value) -> list[Value]:
    address = back.offset(table, back.resize(position, "i64"), f"!llvm.array<{element.bytes} x i8>")
    return [
        back.value("llvm.load", [back.offset(address, lane, element.stored_as)], element.stored_as)
        for lane in range(element.lanes)
    ]


def from_lanes(lanes: Sequence[Value], element: Element) -> Value:
    if element.kind == "c":
        return back.value("complex.create", lanes, element.name)
    return back.compare("ne", lanes[0], 0) if element.kind == "b" else back.resize(lanes[0], element.name)


def to_lanes(value: Value) -> list[Value]:
    element = ELEMENTS[str(value.type)]
    if element.kind == "c":
        return [back.value(f"complex.{part}", [value], element.stored_as) for part in ("re", "im")]
    return [back.resize(value, element.stored_as)]
