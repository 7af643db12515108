"""Takes the number of an attention's keys, and gives the power of two by which a schedule scales all their weights.

An online softmax adds up `weight * v` before it divides by the sum of the weights, and each weight may be 1. So large
values could overflow the total although their mean is finite. That includes those behind a finite mask, whose weights
are 1 until a larger score turns up, and whose infinite total would then be multiplied by 0. With the scale, the weights
add up to at most a half. Scaling rounds nothing, and it cancels in the division.
"""

import struct

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Unsigned

# An f32 has this many bits below its exponent, which has this bias.
_FRACTION_BITS, _BIAS = 23, 127


def scale_logarithm(keys: Unsigned) -> Value:
    """Emit the base-2 logarithm of the scale, as an f32."""
    if keys.known is not None:
        return back.number(f"{-1.0 - keys.known.bit_length()}", "f32")
    return back.value("arith.sitofp", [(_biased_logarithm(keys) - _BIAS).value], "f32")


def scale(keys: Unsigned) -> Value:
    """Emit the scale, as an f32."""
    if keys.known is not None:
        return back.number(f"0x{struct.pack('>f', 0.5 ** (1 + keys.known.bit_length())).hex()}", "f32")
    return back.value("arith.bitcast", [(_biased_logarithm(keys) * (1 << _FRACTION_BITS)).value], "f32")


def _biased_logarithm(keys: Unsigned) -> Unsigned:
    """Emit the scale's exponent field as an i32, from that of the number of keys as an f32."""
    count = back.value("arith.sitofp", [keys.at_least(1).typed("i64")], "f32")
    return 2 * _BIAS - 2 - Unsigned(back.value("arith.bitcast", [count], "i32")) // (1 << _FRACTION_BITS)
