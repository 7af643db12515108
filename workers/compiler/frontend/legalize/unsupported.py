"""Checks a program for unsupported ops, custom calls and types before it is legalized.

It reports them all at once, so that the user need not compile again to find each:

    the op 'tf.Unique' is not supported; nor is 'stablehlo.infeed' (line 3), the type tensor<4xi4> (line 7)
"""

from collections.abc import Iterator, Mapping, Sequence

from workers.compiler.frontend.legalize import deferred_ops
from workers.compiler.frontend.legalize.dialects import custom_calls, linalg
from workers.compiler.frontend.legalize.dialects.table import LOWERINGS, lowering_of
from workers.compiler.frontend.legalize.inlining import CALLS
from workers.compiler.frontend.legalize.tuples import flatten_types
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Block, Op, TensorType, Type, body_of, ops_in
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.signature import checked_type
from workers.spec.spelling import suggest

_CUSTOM_CALLS = ("stablehlo.custom_call", "mhlo.custom_call")
_MAX_LISTED = 20


def refuse_unsupported(entry: Op, functions: Mapping[str, Op]) -> None:
    """Raise one diagnostic for everything unsupported in the entry and in the functions that it reaches."""
    # Each problem is kept once, at its first place. Its message is only the subject of a sentence so far.
    found: dict[str, Diagnostic] = {}
    reached = [entry]

    def note(subject: str, hint: str, op: Op) -> None:
        found.setdefault(subject, Diagnostic(subject, hint, op.location))

    def note_types(types: Sequence[Type], op: Op) -> None:
        for type_ in flatten_types(types):
            if hasattr(type_, "has_rank") and (element := TensorType.of(type_).element) not in ELEMENTS:
                try:
                    checked_type(type_, op.location)
                except Diagnostic as error:
                    found.setdefault(element, Diagnostic(f"the type {type_}", error.hint, op.location))

    def reach(name: str, op: Op) -> None:
        if name not in functions:
            note(f"the function '{name}', which has no body,", "Define it in this source.", op)
        elif functions[name] not in reached:
            reached.append(functions[name])

    note_types(entry.attributes["function_type"].value.inputs, entry)
    for function in reached:
        for op in _ops_to_lower(body_of(function)):
            if op.name in CALLS:
                reach(op.attributes[CALLS[op.name]].value, op)
            elif not lowering_of(op.name):
                note(f"'{op.name}'", _hint_for(op.name), op)
            elif op.name in _CUSTOM_CALLS and (advice := custom_calls.advice_if_unsupported(op, functions)):
                note(f"'{op.name}' to '{custom_calls.target_of(op)}'", advice, op)
            else:
                for name in custom_calls.called_by(op) if op.name in _CUSTOM_CALLS else ():
                    reach(name, op)
                for inner in linalg.unsupported_in_body(op):
                    note(f"'{inner.name}' inside '{op.name}'", linalg.BODY_HINT, inner)
                note_types([result.type for result in op.results], op)
    if found:
        raise _combined(list(found.values()))


def _ops_to_lower(block: Block) -> Iterator[Op]:
    """The ops that legalization will look up, including those in the regions that it inlines."""
    for op in ops_in(block)[:-1]:
        yield op
        for region in op.regions if op.name in deferred_ops.LOWERINGS or op.name == "shape.assuming" else ():
            for inner in region.blocks:
                yield from _ops_to_lower(inner)


def _hint_for(name: str) -> str:
    """Advice for an unsupported op. A name that MLIR does not know may be misspelled, so a close one is suggested."""
    hint = "Keep it outside the kernel."
    if front.context.is_registered_operation(name):
        return hint
    dialect, _, short = name.partition(".")
    siblings = [each.partition(".")[2] for each in LOWERINGS if each.startswith(f"{dialect}.")]
    return f"{suggest(short, siblings)} {hint}".strip()


def _combined(problems: Sequence[Diagnostic]) -> Diagnostic:
    """Join the problems into one diagnostic at the place of the first, with each distinct hint once."""
    first, *others = listed = problems[: 1 + _MAX_LISTED]
    message = "the op " * first.message.startswith("'") + first.message + " is not supported"
    if others:
        message += "; nor is " + ", ".join(map(_with_line, others))
    if rest := len(problems) - len(listed):
        message += f", and {rest} more"
    subjects: dict[str, str] = {}
    for each in listed:
        subjects.setdefault(each.hint, each.message.removesuffix(","))
    hints = [hint if hint == first.hint else f"For {subject}: {hint}" for hint, subject in subjects.items()]
    return Diagnostic(message, " ".join(hints), first.position)


def _with_line(problem: Diagnostic) -> str:
    at = problem.position
    place = "" if not at else f" (line {at.line})" if at.is_in_source else f" (from {at.file}:{at.line})"
    return problem.message.removesuffix(",") + place
