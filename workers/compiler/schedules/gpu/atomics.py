"""Atomic updates for which LLVM has no instruction, as compare-and-swap loops."""

from workers.compiler.ir.buffers import address_of, sizes_of
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import POINTER, Op, Value, replace
from workers.compiler.kernels.kernel import SHARED_POINTER

# Memory orderings, by LLVM's numbers. These are the ones that MLIR gives every other atomic.
_MONOTONIC, _ACQUIRE_RELEASE = 2, 6


def rewrite_user_atomic(op: Op) -> None:
    """Rewrite a `memref.atomic_rmw` that multiplies. Other kinds stay as they are."""
    # The kind is a number whose meaning changes between versions of MLIR, so its name is taken from the op's text.
    kind = op.get_asm(use_local_scope=True, assume_verified=True).partition("memref.atomic_rmw ")[2].split()[0]
    if kind not in ("mulf", "muli"):
        return
    factor, buffer, *subscripts = op.operands
    integer = f"i{factor.type.width}"
    with back.at(op):
        pointer = _element_pointer(buffer, subscripts, integer)
        # A wrong first guess only costs one more iteration, so no load is needed.
        loop = back.op("scf.while", [back.constant(0, integer)], [integer], regions=2)
        replace(op, [_bits_as(loop.results[0], factor.type)])
    attempt, again = (back.block(region, [integer]) for region in loop.regions)
    with back.at(attempt):
        guess = attempt.arguments[0]
        product = _bits_as(back.value(f"arith.{kind}", [_bits_as(guess, factor.type), factor]), integer)
        swap = back.value(
            "llvm.cmpxchg",
            [pointer, guess, product],
            f"!llvm.struct<({integer}, i1)>",
            success_ordering=_ACQUIRE_RELEASE,
            failure_ordering=_MONOTONIC,
        )
        observed = back.value("llvm.extractvalue", [swap], integer, position="array<i64: 0>")
        back.op("scf.condition", [back.compare("ne", observed, guess), observed])
    with back.at(again):
        back.op("scf.yield", list(again.arguments))


def _bits_as(value: Value, type_: object) -> Value:
    return value if str(value.type) == str(type_) else back.value("arith.bitcast", [value], str(type_))


def _element_pointer(buffer: Value, subscripts: list[Value], element: str) -> Value:
    position = back.constant(0, "index")
    for size, subscript in zip(sizes_of(buffer), subscripts, strict=True):
        scaled = back.value("arith.muli", [position, back.constant(size, "index") if isinstance(size, int) else size])
        position = back.value("arith.addi", [scaled, subscript])
    pointer_type = POINTER if buffer.type.memory_space is None else SHARED_POINTER
    start = back.value("llvm.inttoptr", [address_of(buffer)], pointer_type)
    return back.offset(start, back.resize(position, "i64"), element)
