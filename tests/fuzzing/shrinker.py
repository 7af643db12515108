"""A failing program goes in, and a smaller one that fails in the same way comes out.

Every step keeps each value within the range that the generator proved for it. So a shrunk program still has one right
answer, and what it shows is a fault and not a rounding.
"""

import re
from dataclasses import replace

import numpy as np

from tests.fuzzing.comparison import by_xla
from tests.fuzzing.program import names_in


def shrink(program, still_fails, most_attempts=300):
    """Take each simplification that `still_fails` accepts, until none is left. It must reject an invalid program."""
    passes = (_fewer_results, _plainer_calls, _cut_statements, _bypassed_statements, _smaller_inputs, _zeroed_inputs)
    tried, before = {_identity(program)}, None
    while program is not before:
        before = program
        for simplify in passes:
            candidates = simplify(program)
            while (candidate := next(candidates, None)) and len(tried) <= most_attempts:
                if (identity := _identity(candidate)) not in tried:
                    tried.add(identity)
                    if still_fails(candidate):
                        program, candidates = candidate, simplify(candidate)
    return program


def _identity(program):
    return hash((str(program), *(array.tobytes() for arrays in program.calls for array in arrays)))


def _pruned(program):
    """Drop the statements and inputs that no result depends on."""
    needed, statements = {each.name for each in program.results}, []
    for statement in reversed(program.statements):
        if any(each.name in needed for each in statement.results):
            statements.insert(0, statement)
            needed |= names_in(statement.source)
    kept = [number for number, each in enumerate(program.inputs) if each.name in needed]
    return replace(
        program,
        statements=tuple(statements),
        inputs=tuple(program.inputs[number] for number in kept),
        calls=tuple(tuple(arrays[number] for number in kept) for arrays in program.calls),
    )


def _fewer_results(program):
    """Return one value alone, the earliest first, or else one result less."""
    for statement in program.statements:
        for value in statement.results:
            yield _pruned(replace(program, results=(value,)))
            if (value,) == program.results:
                return
    for number in range(len(program.results) if len(program.results) > 2 else 0):
        yield _pruned(replace(program, results=program.results[:number] + program.results[number + 1 :]))


def _plainer_calls(program):
    for name in program.options:
        yield replace(program, options={key: value for key, value in program.options.items() if key != name})
    for arrays in program.calls:
        static = tuple(replace(value, shape=array.shape) for value, array in zip(program.inputs, arrays, strict=True))
        yield replace(program, inputs=static, calls=(arrays,))
        yield replace(program, calls=(arrays,))


def _cut_statements(program):
    """Replace a statement by inputs that hold what XLA computes for it."""
    for statement in reversed(program.statements):
        if set(statement.results) & set(program.results):
            continue
        try:
            exported = replace(program, results=statement.results).export()
            computed = by_xla(exported, program.calls)
        except Exception:
            continue
        shapes = [
            tuple(size if isinstance(size, int) else str(size) for size in each.shape) for each in exported.out_avals
        ]
        inputs = [replace(value, shape=shape) for value, shape in zip(statement.results, shapes, strict=True)]
        cut = replace(
            program,
            inputs=(*program.inputs, *inputs),
            statements=tuple(each for each in program.statements if each is not statement),
            calls=tuple((*arrays, *more) for arrays, more in zip(program.calls, computed, strict=True)),
        )
        yield _pruned(cut)


def _bypassed_statements(program):
    """Let a statement's users read one of its operands instead."""
    values = [*program.inputs, *(value for statement in program.statements for value in statement.results)]
    for statement in program.statements:
        result, *others = statement.results
        for operand in () if others else values:
            is_operand = operand.name != result.name and operand.name in names_in(statement.source)
            if is_operand and operand.dtype == result.dtype and operand.range <= result.range and _is_plain(statement):
                statements = tuple(
                    replace(each, source=re.sub(rf"\b{result}\b", operand.name, each.source))
                    for each in program.statements
                    if each is not statement
                )
                results = tuple(operand if each == result else each for each in program.results)
                yield _pruned(replace(program, statements=statements, results=results))


def _is_plain(statement):
    """The generator writes `jnp.where` only to keep NaNs and zeros from an op that leaves their effect open."""
    return "jnp.where" not in statement.source


def _smaller_inputs(program):
    """Shorten all the static dimensions of one size together, since they probably have to agree."""
    sizes = {size for value in program.inputs for size in value.shape if isinstance(size, int) and size > 1}
    for size in sorted(sizes, reverse=True):
        for smaller in sorted({1, size // 2, size * 7 // 8}):
            yield _resized(program, size, slice(smaller))
            yield _resized(program, size, slice(size - smaller, size))


def _resized(program, size, kept):
    cuts = [(*(kept if each == size else slice(None) for each in value.shape), ...) for value in program.inputs]
    smaller = len(range(size)[kept])
    return replace(
        program,
        inputs=tuple(
            replace(value, shape=tuple(smaller if each == size else each for each in value.shape))
            for value in program.inputs
        ),
        calls=tuple(
            tuple(array[cut].copy() for array, cut in zip(arrays, cuts, strict=True)) for arrays in program.calls
        ),
    )


def _zeroed_inputs(program):
    """Zero a whole input, or one of its halves or quarters."""
    for number in range(len(program.inputs)):
        for part, parts in [(each, count) for count in (1, 2, 4) for each in range(count)]:
            calls = [list(arrays) for arrays in program.calls]
            for arrays in calls:
                arrays[number] = arrays[number].copy()
                np.array_split(arrays[number].reshape(-1), parts)[part][:] = 0
            yield replace(program, calls=tuple(map(tuple, calls)))
