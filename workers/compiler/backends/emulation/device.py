"""Python wrappers that emit calls of the simulated GPU's functions, for use in the instruction tables.

`simulator/runtime/device.ll` defines the functions.
"""

from workers.compiler.backends.emulation.values import (
    BOOL,
    U32,
    U64,
    Operand,
    Type,
    Value,
    call,
    call_void,
    constant,
    emit,
    unsigned,
    where,
)
from workers.compiler.backends.simulator import fragments
from workers.compiler.ir.diagnostics import Diagnostic

DECLARATIONS = f"""{fragments.DECLARATIONS}
declare i32 @farm_sim_grid_dim(i32)
declare i32 @farm_sim_block_dim(i32)
declare i32 @farm_sim_block_id(i32)
declare i32 @farm_sim_thread_id(i32)
declare i32 @farm_sim_lane_id()
declare void @farm_sim_barrier()
declare void @farm_sim_warp_barrier(i64)
declare i64 @farm_sim_exchange(i32, i64)
declare i32 @farm_sim_peek(i32)
declare void @farm_sim_exit()
declare void @farm_sim_trap()
"""
# This mask asks for whichever lanes reach the operation together, as AMD's cross-lane operations do.
CONVERGED = constant(U64, 0)


class NotModelled(Diagnostic):
    """The code uses something that emulation has no model of."""

    def __init__(self, what: str) -> None:
        super().__init__(f"emulation does not model {what}", "Run it on a GPU, or on the target `sim`.")


def position(vector: str, axis: str) -> Value:
    """Emit a read of the x, y or z component of `grid_dim`, `block_dim`, `block_id` or `thread_id`."""
    return call(f"farm_sim_{vector}", U32, constant(U32, "xyz".index(axis)))


def lane_id() -> Value:
    return call("farm_sim_lane_id", U32)


class Exchange:
    """An exchange of 32-bit words among the lanes of a warp, from which shuffles and votes are built.

    Creating one emits a call that offers `word` and waits for the other lanes in the mask `lanes`. The methods then
    read what those lanes offered. `self.lanes` is the mask of the lanes that took part. The simulator keeps only the
    latest exchange's words, so read them before emitting another exchange or a barrier.
    """

    def __init__(self, word: Value, lanes: Value) -> None:
        self.lanes = call("farm_sim_exchange", U64, word.to(U32), lanes.to(U64))

    def has(self, lane: Operand) -> Value:
        """Emit a test of whether a lane took part."""
        return (self.lanes >> lane).to(BOOL)

    def word_of(self, lane: Operand) -> Value:
        """Emit a read of the word that a lane offered, which is garbage if it took no part."""
        return call("farm_sim_peek", U32, constant(U32, 0).like(lane))

    def lanes_that_offered(self, word: Operand, warp_size: int) -> Value:
        """Emit the mask of the lanes that took part and offered this word."""
        matching = constant(U64, 0)
        for lane in range(warp_size):
            matching = where(self.word_of(lane).equals(word), matching | 1 << lane, matching)
        return matching & self.lanes


def barrier() -> None:
    call_void("farm_sim_barrier")


def warp_barrier(lanes: Value) -> None:
    call_void("farm_sim_warp_barrier", lanes.to(U64))


def address_of(pointer: Value, type_: Type = U64) -> Value:
    """Emit a pointer's address. One in shared memory fits in 32 bits."""
    return emit(type_, f"ptrtoint {pointer} to {type_.llvm}")


def load_matrices(row: Value, count: int, is_transposed: bool) -> Value:
    """Emit an `ldmatrix`, and return this lane's word of each matrix, all in one integer."""
    arguments = address_of(row, U32), constant(U64, count), constant(BOOL, is_transposed)
    words = call("farm_sim_load_matrices", Type("unsigned", 128, "<4 x i32>"), *arguments)
    return words.bits.to(unsigned(32 * count))


def start_copy(target: Value, source: Value, size: Value, read: Value) -> None:
    """Emit an asynchronous copy of `size` bytes to an address in shared memory. All but the first `read` are zeros."""
    call_void("farm_sim_copy", constant(U64, -1), source, target, size.to(U64), read.to(U64))


def commit_copies() -> None:
    call_void("farm_sim_commit_copies")


def wait_for_copies(pending: Value) -> None:
    call_void("farm_sim_wait_for_copies", pending.to(U64))
