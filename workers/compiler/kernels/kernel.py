"""One loop nest, described apart from any schedule. The GPU and CPU stages both start from this."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from workers.compiler.ir import host_interface
from workers.compiler.ir.elements import Element

MAX_ARGUMENTS = 64
# Every buffer starts at a multiple of this. The host program checks the caller's.
ALIGNMENT = host_interface.ALIGNMENT
GLOBAL_POINTER, SHARED_POINTER = "!llvm.ptr<1>", "!llvm.ptr<3>"
# In a reduction's loop: gives back its operands, which are the results so far and then a term's values.
TERM = "farm.term"
# In its reducer: gives back `true`, except where a schedule combines results whose terms are interleaved.
IN_ORDER = "farm.in_order"
# In a matrix product's term: gives back its operands, which are a row's element and a column's.
FACTORS = "farm.factors"
# A GPU block computes a square of a matrix product with this side, and has this many threads.
PRODUCT_TILE, PRODUCT_THREADS = 64, 256

# map         nothing is known of the body
# rows        each result is a reduction whose terms are neighbours in memory
# columns     each is one whose terms are not, though neighbouring results' may be
# whole rows  the body's reductions do not depend on the last loop, which runs along their terms
# product     the loops are the batch, rows and columns of a matrix product, and the body is its bare sum
Form: TypeAlias = Literal["map", "rows", "columns", "whole rows", "product"]


@dataclass(frozen=True)
class Parameter:
    position: int


Size: TypeAlias = int | Parameter


@dataclass(frozen=True)
class Access:
    """How a kernel finds the element of a buffer for one iteration.

    contiguous  at the iteration's number
    uniform     at 0
    either      one of those two: `steps[0]` is 1 or 0 at run time
    strided     at the sum of each loop's counter times its step
    """

    element: Element
    buffer: Parameter
    layout: Literal["contiguous", "uniform", "either", "strided"]
    steps: tuple[Size, ...] = ()


@dataclass(frozen=True)
class GivenKernel:
    """A `gpu.func` from the source. The kernel's extents are its grid, x first."""

    text: str
    block: tuple[int, ...]
    # For each of its arguments: a word, or a buffer and then its sizes.
    arguments: tuple[tuple[Parameter, ...], ...]


@dataclass(frozen=True)
class Kernel:
    name: str
    # Takes the stored lanes of each input, the counters and the scalars as i64, and the tables. Gives the lanes of each
    # output.
    body: str
    # Roughly the instructions in the body.
    cost: int
    # Parameter 0 is always the number of threads' worth of work: for a map, the iterations.
    parameters: tuple[Literal["buffer", "size", "scalar"], ...]
    count: Size
    # The loops, outermost first. Empty where no access or counter tells them apart.
    extents: tuple[Size, ...]
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    counters: tuple[int, ...]
    scalars: tuple[Parameter, ...]
    # Buffers that the body reads wherever it likes.
    tables: tuple[Parameter, ...] = ()
    form: Form = "map"
    # How many GPU threads would best share a reduction.
    team: int = 1
    # In place of a body.
    given: GivenKernel | None = None
