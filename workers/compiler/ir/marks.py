"""The marks by which the front end tells the later stages what a loop nest computes.

Every kernel but a user's own leaves the front end as a `linalg.generic` whose loops run over its results. A reduction
is an `scf.for` in that op's body. An attribute says which kind of kernel it is, and identity ops mark the loop's parts:

    linalg.generic {farm.nest = "matmul"} outs(%c) {
      %sum = scf.for %k = %c0 to %K iter_args(%total = %zero) {
        %a = ...; %b = ...                         // The prologue: whatever fused into the operands.
        %lhs, %rhs = "farm.factors"(%a, %b)
        %product = arith.mulf %lhs, %rhs
        %left, %right = "farm.term"(%total, %product)
        scf.yield arith.addf(%left, %right)        // The combiner.
      }
      linalg.yield %sum                            // The epilogue: whatever fused behind the reduction.
    }
"""

from dataclasses import dataclass
from enum import StrEnum, auto

# A kernel takes at most this many arguments, so fusion stops before a group would need more. A single op that needs
# more is a compile error.
MAX_ARGUMENTS = 64

# The attribute of a `linalg.generic` that holds its `NestKind`.
NEST_KIND = "farm.nest"
# This op separates a reduction's prologue from its combiner. It passes on the accumulators, then one term's values.
# Its attribute `is_part` says that the loop is one part of a split reduction, and leaves out the initial values.
TERM = "farm.term"
# A combiner may read this op, which is `true` unless a schedule is merging partial results of interleaved terms.
IN_ORDER = "farm.in_order"
# This op passes on the two elements that a matmul multiplies: one of the left operand and one of the right.
# For a GPU, it then passes on the same two before they were converted to the type of the sums: see `GpuOperands`.
FACTORS = "farm.factors"
# That op may have this attribute, which guesses at a dynamic M. A convolution's is far larger than most matmuls'.
TYPICAL_ROWS = "typical_rows"
# This op launches a `Forall` kernel, which is no loop nest of linalg's. See `frontend/graph/forall.py`.
FORALL = "farm.forall"
# Only the body of a `farm.forall` has these: the op that transposes a matrix in scratch space, and the attribute of an
# `scf.for` whose iterations are independent. It stores elements as a routine does.
TRANSPOSE, SIMD = "farm.transpose", "farm.simd"
# This op passes on an element of a map's only result. Its second operand is the position at which to store it, in place
# of the iteration's own number. No two iterations may name the same position.
PLACED = "farm.placed"
# In a fused row reduction, a `farm.load` has this attribute if it reads at the position of its own row and column.
OWN_ELEMENT = "own_element"
# This op gives the weight whose `number` it has. The runtime holds the weights, so the op owns no buffer.
WEIGHT = "farm.weight"
# This op gives a buffer that keeps its contents from one call to the next. The runtime holds it, as it does a weight.
PERSISTENT = "farm.persistent"
# These ops give constants that lie in the host code's own data.
CONSTANTS = ("memref.get_global", "farm.data")
# The host program has this attribute if its kernels can read that data, as a CPU's can.
SHARED_MEMORY = "farm.shared_memory"
# This op rejects the call with its `message`, unless its first operand is true. The others are the message's values.
CHECK = "farm.check"
# This attribute of a host loop lists the positions of the buffers whose sizes no iteration changes.
SAME_SIZES = "farm.same_sizes"
# A loop nest with this attribute fills such a buffer, and is skipped once that has been done.
ONCE = "once"
# This attribute of a loop nest or a launch is a position in `Program.origins`. It has no `farm.` prefix, because those
# attributes keep equal bodies apart.
ORIGIN = "origin"
# Adjacent loop nests with the same number in the first attribute share a launch. The second says that they are a chain.
# See `memory/shared_launches.py`.
LAUNCH, CHAINED = "launch", "chained"


class RhsLayout(StrEnum):
    """Which elements of a matmul's right operand are neighbours in memory."""

    # Those of a row, which has one k.
    ROWS = auto()
    # Those of a column, as in a transposed operand.
    COLUMNS = auto()
    # The operand has been packed into the panels that the microkernel reads.
    PANELS = auto()


@dataclass(frozen=True)
class CpuOperands:
    """The attributes of `FACTORS` where the front end has prepared a matmul for a CPU's microkernel.

    The left factor is then a plain load, whose position is the sum of a part for its row and a part for its k.
    """

    # This is a key of `ARITHMETIC`, in `tools/microkernels/multiply.py`.
    arithmetic: str
    rhs_layout: RhsLayout


@dataclass(frozen=True)
class GpuOperands:
    """The attributes of `FACTORS` where the front end has emitted a matmul for a GPU."""

    # The element types of the two operands, with their signs.
    elements: tuple[str, ...]
    # A matrix instruction may take both operands in any of these types, which are listed fastest first.
    operand_types: tuple[str, ...]


class NestKind(StrEnum):
    """What a loop nest computes. `kernels/outline.py` turns each kind into a typed kernel."""

    # Each result is independent, and nothing is known of how it is computed.
    MAP = auto()
    # A map that overwrites some elements of a buffer, at the positions that `PLACED` gives.
    UPDATE = auto()
    # Each result is a reduction whose terms are adjacent in memory.
    ROWS = auto()
    # Each result is a reduction, adjacent results read adjacent elements, and each element is read once.
    COLUMNS = auto()
    # Each result is a reduction with any other access pattern, such as a convolution's.
    STRIDED = auto()
    # Each result is a reduction whose combiner may not commute, so its terms must stay in order.
    ORDERED = auto()
    # Each row is reduced, and then every element of the row uses the totals, as in softmax.
    FUSED_ROWS = auto()
    # The loops are the batch, M and N of a matmul, and the reduction runs over K.
    MATMUL = auto()
    # Two matmuls with a softmax between them. `attention_marks.py` describes the body.
    ATTENTION = auto()
