"""Rebuilds the entry function from `farm` ops, with calls inlined and tuples flattened on the way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from workers.compiler.contexts import front
from workers.compiler.diagnostics import Diagnostic, position_of
from workers.compiler.ir import Op, Type, Value, body_of, ops_in
from workers.compiler.legalize import from_hlo, from_linalg, from_tensorflow
from workers.compiler.legalize.maps import Maps
from workers.compiler.legalize.source_op import Lowering, SourceOp
from workers.compiler.signature import Signature, checked_type, find_entry, functions_in
from workers.spelling import suggest

ENTRY = "program"
_LOWERINGS = {**from_tensorflow.LOWERINGS, **from_hlo.LOWERINGS, **from_linalg.LOWERINGS}
_CALLS = {"func.call": "callee", "stablehlo.composite": "decomposition", "mhlo.composite": "decomposition"}
_MAX_LISTED = 20


@dataclass(frozen=True)
class Program:
    module: Op
    signature: Signature

    @property
    def function(self) -> Op:
        return functions_in(self.module)[ENTRY]

    def __str__(self) -> str:
        return str(self.module)


def legalize(source: Op, entry_name: str | None) -> Program:
    functions = functions_in(source)
    entry = find_entry(functions, entry_name)
    _refuse_unsupported(entry, functions)
    declared = entry.attributes["function_type"].value
    arguments, results = (
        tuple(checked_type(type_, entry.location) for type_ in _leaves(types))
        for types in (declared.inputs, declared.results)
    )

    module = front.module()
    with front.at(body_of(module)), front.located(entry.location):
        function = front.function(ENTRY, [str(argument) for argument in arguments], public=True)
        flat = iter(body_of(function).arguments)
        with front.at(body_of(function)):
            nested = [_regroup(type_, flat) for type_ in declared.inputs]
            returned = _inline(entry, nested, functions, Maps(module), callers=())
        front.finish(function, list(_leaves(returned)))
    try:
        front.run(module, "func.func(chlo-legalize-to-stablehlo,stablehlo-complex-math-expander)")
    except front.ir.MLIRError as error:
        first = error.error_diagnostics[0]
        raise Diagnostic(first.message, "Check this op's element types.", first.location) from None
    return Program(module, Signature(entry.attributes["sym_name"].value, arguments, results))


def _lowering_of(op: Op) -> Lowering | None:
    is_scalar_op = op.name.startswith(from_linalg.SCALAR_DIALECTS)
    return from_linalg.scalar_op if is_scalar_op else _LOWERINGS.get(op.name)


def _callee(op: Op, functions: dict[str, Op]) -> Op:
    name = op.attributes[_CALLS[op.name]].value
    if name not in functions:
        raise Diagnostic(f"the function '{name}' has no body", "Define it in this source.", op.location)
    return functions[name]


def _refuse_unsupported(entry: Op, functions: dict[str, Op]) -> None:
    unsupported: dict[str, Op] = {}
    reached = [entry]
    for function in reached:
        for op in ops_in(body_of(function)):
            if op.name in _CALLS:
                if (callee := _callee(op, functions)) not in reached:
                    reached.append(callee)
            elif op.name != "func.return" and not _lowering_of(op):
                unsupported.setdefault(op.name, op)
    if not unsupported:
        return
    first, *others = unsupported.values()
    message = f"the op '{first.name}' is not supported"
    if others:
        message += "; nor is " + ", ".join(map(_with_line, others[:_MAX_LISTED]))
    hint = "Only elementwise programs compile: keep this op outside the kernel."
    if not front.context.is_registered_operation(first.name):
        dialect, _, name = first.name.partition(".")
        siblings = [known.partition(".")[2] for known in _LOWERINGS if known.startswith(f"{dialect}.")]
        hint = f"{suggest(name, siblings)} {hint}".strip()
    raise Diagnostic(message, hint, first.location)


def _with_line(op: Op) -> str:
    position = position_of(op.location)
    return f"'{op.name}'" + (f" (line {position.line})" if position and position.is_in_source else "")


def _inline(
    function: Op, arguments: Sequence[Any], functions: dict[str, Op], maps: Maps, callers: tuple[Op, ...]
) -> list[Any]:
    if function in callers:
        raise Diagnostic("this function calls itself", "Recursion is not supported: unroll it.", function.location)
    *ops, terminator = ops_in(body_of(function))
    values = dict(zip(body_of(function).arguments, arguments, strict=True))
    if terminator.name != "func.return":
        raise Diagnostic("the function does not end in `return`", "Add one.", terminator.location)
    for op in ops:
        source = SourceOp(op, maps, values)
        with front.located(op.location):
            if op.name in _CALLS:
                results = _inline(_callee(op, functions), source.operands, functions, maps, (*callers, function))
            else:
                lowering = _lowering_of(op)
                assert lowering
                results = lowering(source)
        values.update(zip(op.results, results, strict=True))
    return [values[operand] for operand in terminator.operands]


def _members(item: Any) -> Sequence[Any] | None:
    """What a tuple type or a tuple of values holds."""
    if isinstance(item, front.ir.TupleType):
        return [item.get_type(index) for index in range(item.num_types)]
    return item if isinstance(item, tuple) else None


def _leaves(items: Sequence[Any]) -> Iterator[Any]:
    for item in items:
        members = _members(item)
        yield from [item] if members is None else _leaves(members)


def _regroup(type_: Type, flat: Iterator[Value]) -> Any:
    members = _members(type_)
    return next(flat) if members is None else tuple(_regroup(member, flat) for member in members)
