"""linalg's loop nests, as `legalize/loop_nests.py` leaves them."""

import json
from collections.abc import Sequence

from workers.compiler.frontend.graph.flow import Values
from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.frontend.graph.reduction import Reduction, reduce
from workers.compiler.frontend.ops.op import TensorOp
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Index, Int, product, unflatten

# A factor for each loop, and then a constant.
Subscript = Sequence[int]


def _loop_of(subscript: Subscript) -> int | None:
    """If it is one loop and no more."""
    return subscript.index(1) if sorted(subscript) == [*[0] * (len(subscript) - 1), 1] and not subscript[-1] else None


def _value(subscript: Subscript, counters: Index) -> Int:
    return sum((counter * factor for counter, factor in zip(counters, subscript, strict=False)), Int(subscript[-1]))


def _extents(op: TensorOp, subscripts: Sequence[Sequence[Subscript]], loops: int) -> list[Int]:
    t, shapes = op.t, [op.t.sizes(node) for node in op.operands]
    indexed = [pair for own, sizes in zip(subscripts, shapes, strict=True) for pair in zip(own, sizes, strict=True)]
    found: dict[int, Int] = {}
    for subscript, size in indexed:
        if (loop := _loop_of(subscript)) is not None:
            found[loop] = t.same(found.get(loop, size), size)
    if len(found) != loops:
        raise op.error("has a loop whose length no operand gives", "Index some dimension by that loop alone.")
    extents, fits = [found[loop] for loop in range(loops)], []
    for subscript, size in indexed:
        for sign in () if _loop_of(subscript) is not None else (-1, 1):
            corner = [(extent - 1) * (factor * sign > 0) for extent, factor in zip(extents, subscript, strict=False)]
            fits.append(_value(subscript, corner).is_within(size) | product(extents).equals(0))
    shown = shapes[:8]
    t.check(f"linalg: the shapes {', '.join(['%s'] * len(shown))} do not suit the op's loops", fits, *shown)
    return extents


def nest(op: TensorOp) -> list[Node]:
    t, count, body = op.t, len(op.results), op.function(0)
    subscripts, loops = json.loads(op.value("factors")), len(op.argument_elements()) - len(op.operands)
    extents, kept = _extents(op, subscripts, loops), list(map(_loop_of, subscripts[-1]))
    if None in kept or len(set(kept)) != len(kept) or any(own != subscripts[-1] for own in subscripts[-count:]):
        raise op.error("has outputs that are not all indexed alike, by distinct loops", "Split it into several ops.")
    gone = [loop for loop in range(loops) if loop not in kept]
    # An input that does not move with every loop is read again and again.
    inputs = [
        t.inlined(node, 8) if sorted(map(str, map(_loop_of, own))) == sorted(map(str, range(loops))) else t.reread(node)
        for node, own in zip(op.operands[:-count], subscripts, strict=False)
    ]
    outputs = [t.inlined(node, 8) for node in op.operands[-count:]]

    def arguments(index: Index, number: Int) -> list[Value]:
        """The inputs' elements, and then the counters."""
        places = dict(zip((*kept, *gone), (*index, *unflatten(number, [extents[loop] for loop in gone])), strict=True))
        counters = [places[loop] for loop in range(loops)]
        read = [
            t.read(node, [_value(each, counters) for each in own])
            for node, own in zip(inputs, subscripts, strict=False)
        ]
        return [*read, *(counter.value for counter in counters)]

    def step(so_far: Values, given: Values) -> Values:
        return body(*given[: len(inputs)], *so_far, *given[len(inputs) :])

    def initial(index: Index) -> Values:
        return t.read_all(outputs, index)

    frame = [node.element for node in outputs], t.sizes(outputs[0]), product(extents[loop] for loop in gone)
    if len(op.op.regions) == 1:
        return reduce(t, Reduction(*frame, arguments, initial, step, commutes=False, is_sequential=True))
    fold, is_along_rows = op.function(1), all(own and _loop_of(own[-1]) in gone for own in subscripts[:-count])

    def term(index: Index, number: Int) -> Values:
        return step(initial(index), arguments(index, number))

    def combine(left: Values, right: Values) -> Values:
        return fold(*left, *right)

    return reduce(t, Reduction(*frame, term, initial, combine, commutes=True, is_along_rows=is_along_rows))
