"""The thread block that a GPU schedule emits code for: a thread's place in it, its shared memory and its barrier."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, Value, body_of
from workers.compiler.ir.integers import Unsigned
from workers.compiler.kernels.body import Body
from workers.compiler.kernels.kernel import ALIGNMENT, SHARED_POINTER
from workers.compiler.schedules.gpu.primitives import Primitive
from workers.compiler.schedules.vectorize.loops import for_each

# A `gpu.func` has this attribute if its threads pass values to each other through buffers.
SHARES_BUFFERS = "farm.shares_buffers"
# If they do so through only some of its parameters, this attribute lists those instead.
SHARED_PARAMETERS = "farm.shared_parameters"
# This attribute of a `gpu.func` holds its launch's `resident_blocks`.
RESIDENT_BLOCKS = "farm.resident_blocks"


def gpu_index(name: str, type_: str = "index") -> Unsigned:
    """Read a position such as `thread_id` or `block_id` along x, the one dimension that our launches have."""
    return Unsigned(back.resize(back.value(f"gpu.{name}", [], "index", dimension="#gpu<dim x>"), type_))


def barrier() -> None:
    back.op("gpu.barrier")


def add_workgroup_buffer(function: Op, type_: str) -> Value:
    """Give a `gpu.func` a static array in shared memory."""
    function.attributes["workgroup_attributions"] = back.attribute(
        function.attributes["workgroup_attributions"].value + 1
    )
    return body_of(function).add_argument(back.type(type_), back.location)


def allocate_shared(function: Op, size: int, *, is_dynamic: bool) -> Value:
    """Return a pointer to `size` bytes of shared memory, aligned for vector accesses."""
    if is_dynamic:
        memory = back.value("gpu.dynamic_shared_memory", [], "memref<?xi8, #gpu.address_space<workgroup>>")
    else:
        memory = add_workgroup_buffer(function, f"memref<{-(-size // 4)}xi32, #gpu.address_space<workgroup>>")
        function.attributes["workgroup_attrib_attrs"] = back.attribute(f"[{{llvm.align = {ALIGNMENT} : i64}}]")
    address = back.resize(back.value("memref.extract_aligned_pointer_as_index", [memory], "index"), "i64")
    return back.value("llvm.inttoptr", [address], SHARED_POINTER)


@dataclass(frozen=True)
class ThreadBlock:
    # The `gpu.func` that is being emitted, and the kernel's parameters in it.
    function: Op
    parameters: Sequence[Value]
    size: int
    warp_size: int
    # This is i32 or i64, whichever can count the elements of every tensor.
    index_type: str
    max_blocks: int
    # This emits the number of blocks that the launch has. It repeats the host's formula and does not ask the hardware,
    # so the kernel is right only for a launch of that many blocks.
    grid_size: Callable[[], Unsigned]
    shared_memory: Value | None
    # This points to the block's own part of the launch's workspace, if the grid asks for one.
    workspace: Value | None
    # The stage copies the bodies that `call` adds here into the device module.
    called_bodies: dict[Body, None]
    # It declares the primitives that `run` adds here.
    primitives: dict[Primitive, None]

    def grid_stride(self, count: Unsigned, body: Callable[[Unsigned], None]) -> None:
        """Emit a grid-stride loop that deals `count` iterations out to the blocks, which may be fewer than that.

        All of a block's threads run the same iterations, so `body` may hold barriers.
        """
        block_id, grid_size = gpu_index("block_id"), self.grid_size()
        if count.known is not None and count.known == grid_size.known:
            body(block_id)
        else:
            for_each(block_id, count, grid_size, body)

    def shuffle_xor(self, word: Value, distance: Unsigned) -> Value:
        """Exchange an i32 with the lane whose number differs by the bits of `distance`."""
        operands = [word, distance.typed("i32"), back.constant(self.warp_size, "i32")]
        return back.op("gpu.shuffle", operands, ["i32", "i1"], mode="#gpu<shuffle_mode xor>").results[0]

    def shared_element(self, position: Unsigned, type_: str, start_byte: int = 0) -> Value:
        """Return a pointer into the array of `type_` that starts at `start_byte` of the block's shared memory."""
        assert self.shared_memory is not None
        return back.offset(back.offset(self.shared_memory, start_byte, "i8"), position.typed("i32"), type_)

    def run(self, primitive: Primitive, *arguments: Value) -> list[Value]:
        self.primitives[primitive] = None
        return list(back.call(primitive.symbol, arguments, primitive.results).results)

    def call(self, body: Body, arguments: Sequence[Value]) -> list[Value]:
        """Call a kernel's scalar function, which LLVM will inline."""
        self.called_bodies[body] = None
        result_types = body.function.attributes["function_type"].value.results
        return list(back.call(body.name, arguments, result_types).results)
