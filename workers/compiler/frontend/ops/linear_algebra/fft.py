"""Lowers `fft` to a mixed-radix Stockham transform, with one kernel for each radix of each dimension.

In a pass of radix r, each element is a sum of r elements times twiddle factors. So a large prime factor of the length
costs quadratic time. Real transforms go through a full complex one.
"""

import array
import math

from workers.compiler.frontend.graph.buffers import data_buffer
from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.nodes import Node, Stored
from workers.compiler.frontend.ops.linear_algebra.contraction import multiply, summed
from workers.compiler.frontend.ops.movement.slices import sliced
from workers.compiler.frontend.ops.op import TensorOp
from workers.compiler.frontend.scalar.expressions import Scalar
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Index, Int, replaced
from workers.compiler.tools.libm.functions import roots_of_unity

# Small prime factors are multiplied together, up to this radix, so that there are fewer passes.
_MAX_COMPOSITE_RADIX = 16
_MAX_LENGTH = 2**24


def fft(op: TensorOp) -> list[Node]:
    graph, kind, lengths, element = op.graph, op.enum("fft_type"), op.integers("fft_length"), op.elements[0]
    sizes = graph.sizes(op.operands[0])
    # The sign in exp(sign * 2 pi i * j * k / n) is -1 for FFT and RFFT, and +1 for their inverses, IFFT and IRFFT.
    sign = 1 if kind.startswith("I") else -1
    if not all(0 < length <= _MAX_LENGTH for length in lengths):
        raise op.error(f"has the lengths {lengths}", f"Give lengths from 1 to {_MAX_LENGTH:,}.")
    # A real signal's spectrum is symmetric, so only half of its last dimension is stored.
    stored_length = lengths[-1] // 2 + 1
    # The transform runs over the dimensions from `first` to `last`, and those before them are a batch.
    first, last = len(sizes) - len(lengths), len(sizes) - 1
    for size, length in zip(sizes[first:], [*lengths[:-1], stored_length] if kind == "IRFFT" else lengths, strict=True):
        graph.require_equal(size, Int(length))
    # The list of conditions is empty, because this checks those that `require_equal` has just queued.
    graph.check(f"{op.name}: the shape %s does not end in the lengths of its transform", [], sizes)

    node = graph.converted(op.operands[0], element, f"complex<{ELEMENTS[element].stored_as}>")
    if kind == "RFFT":
        spectrum = _transformed(graph, node, last, lengths[-1], sign)
        node = sliced(graph, spectrum, [Int(0)] * len(sizes), [*sizes[:-1], Int(stored_length)])
    for dimension, length in enumerate(lengths[:-1] if kind in ("RFFT", "IRFFT") else lengths, first):
        node = _transformed(graph, node, dimension, length, sign)
    count = math.prod(lengths)

    def scaled(z: Scalar) -> Scalar:
        return (z.real / count).with_imaginary(z.imag / count)

    if kind == "IRFFT":
        node = _transformed(graph, _full_spectrum(graph, node, lengths[-1]), last, lengths[-1], sign)
        return [graph.mapped(f"real over {count}", lambda z: z.real / count, [node.element], node)]
    return [graph.mapped(f"over {count}", scaled, [node.element], node) if kind == "IFFT" else node]


def _transformed(graph: GraphBuilder, node: Node, dimension: int, length: int, sign: int) -> Node:
    """Emit the unscaled transform along one dimension. `sign` is that of the exponent."""
    twiddles = _twiddle_table(node.element, length, sign)

    def stockham_pass(source: Node, sub_length: int, radix: int) -> Node:
        """Combine transforms of length `sub_length` into ones that are `radix` times as long.

        With `span = sub_length * radix`, element `k` of the result is the sum, for `j` from 0 to `radix - 1`, of

            source[k // span * sub_length + k % sub_length + j * length // radix] * exp(sign * 2 pi i * j * k / span)
        """

        def term(index: Index, j: Int) -> Value:
            k, span = index[dimension], sub_length * radix
            position = k // span * sub_length + k % sub_length + j * (length // radix)
            twiddle = graph.read(twiddles, [j * (k % span) % span * (length // span)])
            return multiply(graph, source.element, graph.read(source, replaced(index, dimension, position)), twiddle)

        return summed(graph, source.element, graph.sizes(source), Int(radix), term)

    radices = _radices(length)
    for passes_done, radix in enumerate(radices):
        node = stockham_pass(graph.rereadable(node), math.prod(radices[:passes_done]), radix)
    return node


def _radices(length: int) -> list[int]:
    """Factor a length into the radices of its passes: 360 gives [8, 9, 5]."""
    radices: list[int] = []
    factor = 2
    while length > 1:
        # If no factor up to its square root divides it, what is left is prime.
        factor = length if factor * factor > length else factor
        if length % factor:
            factor += 1
            continue
        length //= factor
        if radices and radices[-1] * factor <= _MAX_COMPOSITE_RADIX:
            radices[-1] *= factor
        else:
            radices.append(factor)
    return radices


def _twiddle_table(element: str, length: int, sign: int) -> Node:
    """Return the roots of unity as a constant, so that every target multiplies by the same numbers."""
    parts = array.array("f" if element == "complex<f32>" else "d", roots_of_unity(length, sign))
    return Stored(element, (length,), data_buffer(parts.tobytes(), element, (length,)))


def _full_spectrum(graph: GraphBuilder, stored_half: Node, length: int) -> Node:
    """Extend the stored half of a real signal's spectrum by its mirrored conjugate."""
    stored_half = graph.fusible(stored_half)

    def element_at(index: Index) -> Value:
        is_stored = index[-1] <= length // 2
        value = graph.read(stored_half, [*index[:-1], is_stored.select(index[-1], length - index[-1])])
        conjugate = graph.scalar("conjugate", lambda z: z.real.with_imaginary(-z.imag), [stored_half.element], value)
        return is_stored.pick(value, conjugate)

    return graph.indexed(stored_half.element, [*graph.sizes(stored_half)[:-1], Int(length)], [stored_half], element_at)
