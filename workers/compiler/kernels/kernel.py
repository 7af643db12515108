"""The kinds of kernel. Each says what one launch computes. Only a user kernel says anything of threads.

    Kernel
      UserKernel              a `gpu.func` from the source
      KernelGroup             loop nests that share a launch on a GPU
      LoopNest                loops over the results, around a scalar body
        Map                   independent results
          Update              results that overwrite part of a buffer
        Forall                iterations that store their results themselves: sorts, scans, scatters and FFTs
        Reduction             prologue -> reduction loop -> epilogue
          RowReduction        terms adjacent in memory
          ColumnReduction     terms apart in memory
          FusedRowReduction   softmax and the norms
          Contraction         matmuls
        Attention             matmul -> softmax -> matmul
        Routine               a sequential program for each item, such as a factorization of each matrix

Kernels compare by value, so equal layers of a model share one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from workers.compiler.ir import host_interface
from workers.compiler.ir.core import Op, Value
from workers.compiler.ir.elements import Element
from workers.compiler.ir.marks import CpuOperands, GpuOperands, RhsLayout
from workers.compiler.kernels.attention import AttentionParts
from workers.compiler.kernels.body import Body, Subgraph

# Every buffer starts at a multiple of this many bytes. The host program checks the caller's.
ALIGNMENT = host_interface.ALIGNMENT
MAX_ELEMENTS_32_BIT = 2**31 - 1
GLOBAL_POINTER, SHARED_POINTER = "!llvm.ptr<1>", "!llvm.ptr<3>"

# A size has the target's index type, and a scalar is always an i64.
ParameterKind: TypeAlias = Literal["buffer", "size", "scalar"]
Layout: TypeAlias = Literal["contiguous", "uniform", "either", "strided"]


@dataclass(frozen=True)
class Parameter:
    """A reference to one of the kernel's parameters."""

    position: int


# A size is either static or passed at launch.
Size: TypeAlias = int | Parameter


@dataclass(frozen=True)
class Access:
    """How a loop nest finds an iteration's element in a buffer. The layout says at which position it lies.

    contiguous  The iteration's row-major number.
    uniform     Always 0: a broadcast scalar.
    either      One of those two. `strides[0]` is 1 or 0 at run time.
    strided     The sum of each loop's counter times its stride.
    """

    element: Element
    buffer: Parameter
    layout: Layout
    strides: tuple[Size, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """What every kernel has: a symbol and the parameters that the host program passes."""

    name: str = ""
    # Parameter 0 is always `count`. On a GPU, host code passes the launch's work in its place (see `Grid`), so a GPU
    # schedule whose grid has a tile must not read a dynamic `count`. It has the extents instead.
    parameters: tuple[ParameterKind, ...]
    # The number of results, or of a user kernel's threads. Nothing is launched if it is 0.
    count: Size
    outputs: tuple[Access, ...] = ()

    def parameter_types(self, pointer_type: str, index_type: str) -> list[str]:
        types = {"buffer": pointer_type, "size": index_type, "scalar": "i64"}
        return [types[kind] for kind in self.parameters]


@dataclass(frozen=True, kw_only=True)
class UserKernel(Kernel):
    """A `gpu.func` that the user wrote, with the grid and block of its launch (x first)."""

    text: str
    grid: tuple[Parameter, ...]
    block: tuple[int, ...]
    # What each of the function's arguments is made from: one scalar, or a buffer followed by its sizes.
    arguments: tuple[tuple[Parameter, ...], ...]


@dataclass(frozen=True, kw_only=True)
class LoopNest(Kernel):
    """A kernel that runs `body` once for each element of its outputs.

    The body takes, in order: an element of each of `inputs`, the loop counters listed in `counters`, `scalars`, and
    `tables`. It returns an element of each output.
    """

    body: Body
    # The trip counts, outermost first. A map leaves them out if no access or counter tells its loops apart.
    extents: tuple[Size, ...]
    inputs: tuple[Access, ...]
    counters: tuple[int, ...]
    scalars: tuple[Parameter, ...]
    # Buffers that the body indexes by itself, as a gather or a reduction does.
    tables: tuple[Parameter, ...]

    @property
    def accesses(self) -> tuple[Access, ...]:
        return (*self.inputs, *self.outputs)

    @property
    def widest_element_bytes(self) -> int:
        """The size of the largest element of `inputs` and `outputs`."""
        return max(access.element.bytes for access in self.accesses)

    @property
    def loaded_element_bytes(self) -> list[int]:
        """The size of each element that one iteration loads, from inputs and from tables."""
        return [*self.body.table_load_bytes, *(access.element.bytes for access in self.inputs)]

    @property
    def has_complex_access(self) -> bool:
        return any(access.element.parts > 1 for access in self.accesses)


@dataclass(frozen=True)
class Transposition:
    """Inputs of a map that are contiguous along an outer loop, while the outputs are contiguous along the last."""

    loop: int
    inputs: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Map(LoopNest):
    """Elementwise ops, fused with the broadcasts, transposes, slices and gathers that feed them."""

    def transposition(self, *, min_extent: int, max_inputs: int) -> Transposition | None:
        """Find inputs that are read transposed, unless either loop is known to be shorter than `min_extent`.

        An input counts only if its stride of 1 is static. The result has at most `max_inputs`, all along one loop, and
        a schedule reads the others as it would in any map.
        """
        if self.has_complex_access:
            return None
        inputs_by_loop: dict[int, list[int]] = {}
        for number, access in enumerate(self.inputs):
            # Along the last loop, the input is neither broadcast nor known to be contiguous, but along another it is.
            if access.layout == "strided" and access.strides[-1] not in (0, 1) and 1 in access.strides:
                innermost_unit_stride = len(access.strides) - 1 - access.strides[::-1].index(1)
                inputs_by_loop.setdefault(innermost_unit_stride, []).append(number)
        for loop, inputs in inputs_by_loop.items():
            if not any(isinstance(size, int) and size < min_extent for size in (self.extents[loop], self.extents[-1])):
                return Transposition(loop, tuple(inputs[:max_inputs]))
        return None


@dataclass(frozen=True, kw_only=True)
class Forall(LoopNest):
    """A parallel loop without inputs or outputs, whose body loads from its tables and stores to them.

    No iteration accesses an element that another one writes. After its tables, the body takes its scratch arrays.
    """

    # An estimate of the loads and stores in one iteration.
    steps: Size
    # If this is not 0, adjacent iterations of the last loop are worth running in the lanes of that many registers.
    vectors: int
    # The size of each array that an iteration needs for itself. The front end asks for those only on a CPU.
    scratch_bytes: tuple[int, ...]

    @property
    def widest_element_bytes(self) -> int:
        return max(self.body.table_load_bytes, default=1)


@dataclass(frozen=True, kw_only=True)
class Update(Map):
    """A map whose body returns, after its one element, the position in the output at which to store that."""

    def transposition(self, *, min_extent: int, max_inputs: int) -> None:
        return None


@dataclass(frozen=True, kw_only=True)
class Reduction(LoopNest):
    """A loop nest whose body holds reduction loops, each with its fused prologue, and then an epilogue.

    `body.reductions` is empty if canonicalization has removed a loop of at most one iteration.
    """

    @property
    def epilogue(self) -> Subgraph:
        """The ops that compute the results from the reductions' totals."""
        return self.body.outputs

    @property
    def has_epilogue(self) -> bool:
        totals = [total for reduction in self.body.reductions for total in reduction.totals]
        return list(self.epilogue.values) != totals


@dataclass(frozen=True, kw_only=True)
class RowReduction(Reduction):
    """Each result reduces terms that are adjacent in memory, as `x.sum(-1)` does."""


@dataclass(frozen=True, kw_only=True)
class ColumnReduction(Reduction):
    """Each result reduces terms that lie apart in memory, as `x.sum(0)` or a convolution does."""

    # If false, the terms of one result must be combined in order, by one thread.
    commutes: bool = True
    # Adjacent results read adjacent elements and no element is read twice, so memory bandwidth bounds the kernel.
    is_streaming: bool = False


@dataclass(frozen=True, kw_only=True)
class FusedRowReduction(Reduction):
    """Reductions along the last loop, whose epilogue runs for every element of the row, as in softmax.

    The totals do not depend on the last loop's counter, so a schedule computes them once for each row.
    """


@dataclass(frozen=True, kw_only=True)
class Contraction(Reduction):
    """A batched matmul. Its loops are the batch, M and N, and its one reduction runs over K.

    The front end makes one only of a matmul that sums in f32, f64 or i32, and the schedules rely on that. If K turns
    out to be 0 or 1, its loop may have been removed, so check `body.reductions` before using `operands`.
    """

    # M is dynamic, but the host program launches this kernel only where it is small, as it is in decoding.
    has_few_rows: bool = False

    @property
    def typical_rows(self) -> int | None:
        """The best guess at a dynamic M, if the host program or the front end has one.

        Their guesses stay in separate fields, because merging them would change the digest in every matmul's name, and
        tuning files refer to that name.
        """
        return 1 if self.has_few_rows else self.body.typical_rows

    @property
    def operands(self) -> tuple[Subgraph, Subgraph]:
        """The prologues, which compute the left operand's element (m, k) and the right operand's (k, n)."""
        return self._factor(0), self._factor(1)

    @property
    def narrow_operands(self) -> tuple[Subgraph, Subgraph]:
        """The same elements before they are converted to the type of the sums. Only a GPU's kernel has these."""
        return self._factor(2), self._factor(3)

    def _factor(self, position: int) -> Subgraph:
        assert self.body.factors is not None
        return Subgraph([self.body.factors.operands[position]], (self.body.block, self.body.reductions[0].block))

    @property
    def gpu_operands(self) -> GpuOperands:
        assert self.body.factors is not None
        attributes = self.body.factors.attributes
        return GpuOperands(*(tuple(attributes[name].value.split()) for name in ("elements", "operand_types")))

    @property
    def cpu_operands(self) -> CpuOperands | None:
        if self.body.factors is None or "arithmetic" not in (attributes := self.body.factors.attributes):
            return None
        return CpuOperands(attributes["arithmetic"].value, RhsLayout(attributes["rhs_layout"].value))


@dataclass(frozen=True, kw_only=True)
class Attention(LoopNest):
    """`softmax(score(Q K^T)) V`, whose scores need never be in memory all at once.

    Its last loop runs along the columns of V. Each other loop runs over rows, which share their K and V, or is a batch.
    """

    @property
    def parts(self) -> AttentionParts:
        return AttentionParts.of(self.body)


@dataclass(frozen=True, kw_only=True)
class Routine(LoopNest):
    """A kernel whose body has no results, and overwrites its tables. `ir/routine_marks.py` describes the body.

    Its first extent is the number of items. The second is no loop, but an estimate of the multiply-adds in one item.
    """

    # No marked loop of the body has more iterations than this, if that is known.
    width: int | None


@dataclass(frozen=True)
class Member:
    """One kernel of a group, with the group's parameter that stands for each of its own."""

    kernel: LoopNest
    arguments: tuple[Parameter, ...]

    def select(self, arguments: Sequence[Value]) -> list[Value]:
        """Return its own arguments, given the group's."""
        return [arguments[each.position] for each in self.arguments]


@dataclass(frozen=True, kw_only=True)
class KernelGroup(Kernel):
    """Kernels that one launch computes. `memory/shared_launches.py` chooses them.

    Its count is that of its largest member. Parameter 1 is 0, unless the schedule launches the members one by one and
    passes a member's number there.
    """

    members: tuple[Member, ...]
    # Without this the members are independent. With it there are two, of equal extents: the first writes this buffer,
    # and each iteration of the second reads the element at its own position.
    link: Parameter | None = None


@dataclass(frozen=True)
class KernelModule:
    """Kernels that are compiled together: all those of a small program, or a single one of a model."""

    # This module holds the scalar function of each kernel.
    bodies: Op
    kernels: tuple[Kernel, ...]
    # Their program has a tensor whose static shape is too large for 32-bit indices.
    has_huge_tensors: bool

    def __str__(self) -> str:
        return "".join([*(f"// {kernel}\n" for kernel in self.kernels), str(self.bodies)])
