"""Warp shuffles, in the two forms that leave the gpu stage.

Both move one 32-bit word. An `xor` shuffle is of the whole warp. An `idx` shuffle names its source by its lane in the
warp, and its width says which lanes take part: those in the same segment of that many lanes.

MLIR's lowerings disagree with each other on every other form, and NVIDIA's crashes on narrow types. So a user's
shuffle is rewritten to `idx` shuffles, with the arithmetic on lanes made explicit.
"""

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, Value, defining_op, replace, walk
from workers.compiler.ir.diagnostics import Diagnostic


def mode_of(shuffle: Op) -> str:
    """Return "xor", "up", "down" or "idx", from the text of the attribute, `#gpu<shuffle_mode xor>`."""
    return str(shuffle.attributes["mode"]).removesuffix(">").split()[-1]


def _segment_start(lane: Value, width: Value) -> Value:
    return back.value("arith.subi", [lane, back.value("arith.remui", [lane, width])])


def segment_mask(lane: Value, width: Value) -> Value:
    """Return an i64 with a bit set for each lane of this lane's segment."""
    unused = back.value("arith.subi", [back.constant(64), back.resize(width, "i64")])
    first_segment = back.value("arith.shrui", [back.constant(-1), unused])
    return back.value("arith.shli", [first_segment, back.resize(_segment_start(lane, width), "i64")])


def rewrite_user_shuffle(op: Op, warp_size: int) -> None:
    """Rewrite a shuffle of any mode and type. A lane whose source is outside its segment keeps its own value."""
    value, offset, width = op.operands
    origin = defining_op(width)
    constant = origin.attributes["value"].value if origin is not None and origin.name == "arith.constant" else None
    if constant is not None and not 1 <= constant <= warp_size:
        message = f"a `gpu.shuffle` has width {constant}, but a warp has {warp_size} lanes"
        raise Diagnostic(message, f"Use a width from 1 to {warp_size}, or a target with wider warps.")
    with back.at(op):
        # A width that is known only at run time is clamped instead.
        width = back.value("arith.minui", [width, back.constant(warp_size, "i32")])
        width = back.value("arith.maxui", [width, back.constant(1, "i32")])
        lane = back.resize(back.value("gpu.lane_id", [], "index"), "i32")
        start = _segment_start(lane, width)
        combine = {"xor": "arith.xori", "up": "arith.subi", "down": "arith.addi"}.get(mode_of(op))
        wanted = back.value(combine, [back.value("arith.subi", [lane, start]), offset]) if combine else offset
        source = back.value("arith.addi", [start, wanted])
        is_valid = back.value(
            "arith.andi", [back.compare("ult", wanted, width), back.compare("ult", source, warp_size)]
        )
        source = back.value("arith.select", [is_valid, source, lane])
        replace(op, [_shuffled(value, source, width), is_valid])


def _shuffled(value: Value, source: Value, width: Value) -> Value:
    """Read `value` from the lane `source`, as one `idx` shuffle for each 32 bits of it."""
    type_ = str(value.type)
    if type_.startswith("vector"):
        raise Diagnostic(f"a `gpu.shuffle` of a {type_} is not supported", "Shuffle its elements one by one.")
    bits = value.type.width
    integer, padded = f"i{bits}", f"i{-(-bits // 32) * 32}"
    whole = value if type_ == integer else back.value("arith.bitcast", [value], integer)
    whole = whole if padded == integer else back.value("arith.extui", [whole], padded)
    received = back.constant(0, padded)
    for shift in (back.constant(each, padded) for each in range(0, bits, 32)):
        word = back.resize(back.value("arith.shrui", [whole, shift]), "i32")
        word = back.op("gpu.shuffle", [word, source, width], ["i32", "i1"], mode="#gpu<shuffle_mode idx>").results[0]
        word = word if padded == "i32" else back.value("arith.extui", [word], padded)
        received = back.value("arith.ori", [received, back.value("arith.shli", [word, shift])])
    received = back.resize(received, integer)
    return received if type_ == integer else back.value("arith.bitcast", [received], type_)


def indexed_shuffles(kernel: Op) -> list[Op]:
    """Return a kernel's `idx` shuffles, whose segments each vendor's backend must spell in its own way."""
    return [op for op in walk(kernel) if op.name == "gpu.shuffle" and mode_of(op) == "idx"]
