"""Writes, as LLVM IR, a function that runs one matrix instruction on the simulator.

A `WarpMultiply` goes in, which lists the elements that each lane holds. Out come those lists as constants for
`runtime/matrices.ll`, and a function in which a lane leaves its fragments in its registers, waits for the warp, and
takes its new sums. The simulator makes the lists from the table's layouts, and emulation from its own formulas.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

# These are the widths of the types of element. "tf32" ignores the low bits of an f32, as the hardware does.
_BITS = {
    "f64": 64,
    **dict.fromkeys(("f32", "tf32", "rounded tf32", "i32", "saturating i32"), 32),
    **dict.fromkeys(("f16", "bf16"), 16),
    **dict.fromkeys(("i8", "u8", "f8E5M2", "f8E4M3FN", "f8E4M3FNUZ", "f8E5M2FNUZ"), 8),
}
# `farm_sim_decode` in `runtime/matrices.ll` knows a type by its position here.
ELEMENT_TYPES = tuple(_BITS)
# A module that holds the text of `multiply_function`, or calls the functions for matrices and copies, needs these.
DECLARATIONS = """
declare ptr addrspace(5) @farm_sim_registers(i64)
declare void @farm_sim_multiply(ptr)
declare <4 x i32> @farm_sim_load_matrices(i32, i64, i1)
declare void @farm_sim_copy(i64, i64, i32, i64, i64)
declare void @farm_sim_commit_copies()
declare void @farm_sim_wait_for_copies(i64)
"""
# The left operand, the right operand and the sums start at these bytes of a lane's registers.
_STARTS = (0, 64, 128)


@dataclass(frozen=True)
class Fragments:
    """How one matrix is spread over a warp. `places[lane][element]` is a row and a column."""

    type: str
    places: tuple[tuple[tuple[int, int], ...], ...]

    @staticmethod
    def of(type_: str, lanes: int, elements: int, place: Callable[[int, int], tuple[int, int]]) -> "Fragments":
        """List the places that a function of the lane and the element gives."""
        return Fragments(type_, tuple(tuple(place(lane, each) for each in range(elements)) for lane in range(lanes)))

    @property
    def bits(self) -> int:
        """The size of one lane's fragment."""
        return len(self.places[0]) * _BITS[self.type]

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = zip(*(place for lane in self.places for place in lane), strict=True)
        return max(rows) + 1, max(columns) + 1


@dataclass(frozen=True)
class WarpMultiply:
    """An instruction that computes `sums + lhs @ rhs`."""

    lhs: Fragments
    rhs: Fragments
    sums: Fragments


def multiply_function(name: str, multiply: WarpMultiply, types: Sequence[str]) -> str:
    """Define a function of a lane's three fragments, which have these LLVM types, that returns its new sums."""
    matrices = list(enumerate((multiply.lhs, multiply.rhs, multiply.sums)))
    tables = [f'@"{name} positions {at}" = private constant {_positions(each)}' for at, each in matrices]
    records = ", ".join(
        f"{{i64, i64, i64, ptr}} {{i64 {ELEMENT_TYPES.index(each.type)}, i64 {_STARTS[at]}, "
        f'i64 {len(each.places[0])}, ptr @"{name} positions {at}"}}'
        for at, each in matrices
    )
    sizes = ", ".join(
        f"i64 {size}" for size in (len(multiply.sums.places), *multiply.sums.shape, multiply.lhs.shape[1])
    )
    array = "[3 x {i64, i64, i64, ptr}]"
    stores = [
        f"  %at{at} = call ptr addrspace(5) @farm_sim_registers(i64 {_STARTS[at]})\n"
        f"  store {type_} %fragment{at}, ptr addrspace(5) %at{at}, align 8"
        for at, type_ in enumerate(types)
    ]
    parameters = ", ".join(f"{type_} %fragment{at}" for at, type_ in enumerate(types))
    return "\n".join(
        [
            *tables,
            f'@"{name} record" = private constant {{{array}, i64, i64, i64, i64}} {{{array} [{records}], {sizes}}}',
            f'define {types[2]} @"{name}"({parameters}) alwaysinline {{',
            *stores,
            f'  call void @farm_sim_multiply(ptr @"{name} record")',
            f"  %sums = load {types[2]}, ptr addrspace(5) %at2, align 8",
            f"  ret {types[2]} %sums",
            "}",
        ]
    )


def _positions(fragments: Fragments) -> str:
    """Return the constant that lists each element's position in the row-major matrix, inverted where it repeats."""
    columns, seen, entries = fragments.shape[1], set(), []
    for lane in fragments.places:
        for row, column in lane:
            position = row * columns + column
            entries.append(f"i16 {~position if position in seen else position}")
            seen.add(position)
    return f"[{len(entries)} x i16] [{', '.join(entries)}]"
