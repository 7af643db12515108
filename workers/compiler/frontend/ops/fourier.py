"""Fourier transforms, as Stockham passes: one for each group of the length's factors."""

import array
import math

from workers.compiler.frontend.graph.nodes import Node, Stored
from workers.compiler.frontend.graph.tensors import Tensors
from workers.compiler.frontend.ops.contracting import summed, times
from workers.compiler.frontend.ops.movement import sliced
from workers.compiler.frontend.ops.op import Lowering, TensorOp
from workers.compiler.fusion.generic import data_buffer
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Index, Int, replaced
from workers.compiler.tools.libm.functions import roots_of_unity

_LARGEST_GROUP = 16
_MAX_LENGTH = 2**24


def _radices(length: int) -> list[int]:
    radices: list[int] = []
    factor = 2
    while length > 1:
        factor = length if factor * factor > length else factor
        if length % factor:
            factor += 1
            continue
        length //= factor
        radices.append(factor * (radices.pop() if radices and radices[-1] * factor <= _LARGEST_GROUP else 1))
    return radices


def _roots_of_unity(element: str, length: int, sign: int) -> Node:
    """A table, so that every target multiplies by the same, exact, factors."""
    parts = array.array("f" if element == "complex<f32>" else "d", roots_of_unity(length, sign))
    return Stored(element, (length,), data_buffer(parts.tobytes(), element, (length,)))


def _transformed(t: Tensors, node: Node, dimension: int, length: int, sign: int) -> Node:
    roots = _roots_of_unity(node.element, length, sign)

    def one_pass(source: Node, done: int, radix: int) -> Node:
        """From transforms of length `done`, to ones that are `radix` times as long."""

        def term(index: Index, number: Int) -> Value:
            place, span = index[dimension], done * radix
            inner = place // span * done + place % done + number * (length // radix)
            root = t.read(roots, [number * (place % span) % span * (length // span)])
            return times(t, source.element, t.read(source, replaced(index, dimension, inner)), root)

        return summed(t, source.element, t.sizes(source), Int(radix), term)

    radices = _radices(length)
    for number, radix in enumerate(radices):
        node = one_pass(t.reread(node), math.prod(radices[:number]), radix)
    return node


def _mirrored(t: Tensors, half: Node, length: int) -> Node:
    """A real signal's whole spectrum."""
    half = t.inlined(half)

    def at(index: Index) -> Value:
        is_given = index[-1] <= length // 2
        value = t.read(half, [*index[:-1], is_given.select(index[-1], length - index[-1])])
        return is_given.pick(
            value, t.scalar("conjugate", lambda z: z.real.with_imaginary(-z.imag), [half.element], value)
        )

    return t.indexed(half.element, [*t.sizes(half)[:-1], Int(length)], [half], at)


def _fft(op: TensorOp) -> list[Node]:
    t, kind, lengths, given = op.t, op.case("fft_type"), op.integers("fft_length"), op.elements[0]
    sizes, sign = t.sizes(op.operands[0]), 1 if kind.startswith("I") else -1
    if not all(0 < length <= _MAX_LENGTH for length in lengths):
        raise op.error(f"has the lengths {lengths}", f"Give lengths from 1 to {_MAX_LENGTH:,}.")
    half, first = lengths[-1] // 2 + 1, len(sizes) - len(lengths)
    for size, length in zip(sizes[first:], [*lengths[:-1], half] if kind == "IRFFT" else lengths, strict=True):
        t.same(size, Int(length))
    t.check(f"{op.name}: the shape %s does not end in the lengths of its transform", [], sizes)

    node = t.converted(op.operands[0], given, f"complex<{ELEMENTS[given].stored_as}>")
    if kind == "RFFT":
        node = sliced(
            t, _transformed(t, node, len(sizes) - 1, lengths[-1], sign), [Int(0)] * len(sizes), [*sizes[:-1], Int(half)]
        )
    for dimension, length in enumerate(lengths[:-1] if "R" in kind else lengths, first):
        node = _transformed(t, node, dimension, length, sign)
    if kind == "IRFFT":
        node = _transformed(t, _mirrored(t, node, lengths[-1]), len(sizes) - 1, lengths[-1], sign)
    count = math.prod(lengths)
    if kind == "IFFT":
        return [
            t.mapped(f"over {count}", lambda z: (z.real / count).with_imaginary(z.imag / count), [node.element], node)
        ]
    return [t.mapped(f"real over {count}", lambda z: z.real / count, [node.element], node) if kind == "IRFFT" else node]


LOWERINGS: dict[str, Lowering] = {"fft": _fft}
