"""The simulated GPU's functions, as the instruction tables call them. `simulator/runtime/device.ll` defines them."""

from workers.compiler.backends.emulation.values import BOOL, U32, U64, Operand, Value, call, constant, run, where
from workers.compiler.ir.diagnostics import Diagnostic

DECLARATIONS = """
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
# The mask for an operation among whichever lanes reach it together.
CONVERGED = constant(U64, 0)


class NotModelled(Diagnostic):
    def __init__(self, what: str) -> None:
        super().__init__(f"emulation does not model {what}", "Run it on a GPU, or on the target `sim`.")


def position(vector: str, axis: str) -> Value:
    """Return a component of `grid_dim`, `block_dim`, `block_id` or `thread_id`."""
    return call(f"farm_sim_{vector}", U32, constant(U32, "xyz".index(axis)))


def lane_id() -> Value:
    return call("farm_sim_lane_id", U32)


class Exchange:
    """Offers a word to the lanes in a mask, and waits until it can read theirs."""

    def __init__(self, word: Value, lanes: Value) -> None:
        self.lanes = call("farm_sim_exchange", U64, word.to(U32), lanes.to(U64))

    def has(self, lane: Operand) -> Value:
        return (self.lanes >> lane).to(BOOL)

    def word_of(self, lane: Operand) -> Value:
        return call("farm_sim_peek", U32, constant(U32, 0).like(lane))

    def lanes_that_offered(self, word: Operand, warp_size: int) -> Value:
        found = constant(U64, 0)
        for lane in range(warp_size):
            found = where(self.word_of(lane).equals(word), found | 1 << lane, found)
        return found & self.lanes


def barrier() -> None:
    run("farm_sim_barrier")


def warp_barrier(lanes: Value) -> None:
    run("farm_sim_warp_barrier", lanes.to(U64))
