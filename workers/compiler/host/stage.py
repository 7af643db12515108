"""The host stage: compiles a program's host function to native code, behind the interface of `ir/host_interface.py`.

The function comes from the `loops` stage, where it works on memrefs and calls its kernels by name. Here it gets the
entry's C signature, and whatever it needs from a runtime becomes a call of the support library:

    %sum = memref.alloc(%n)       ->  %data = call @farm_allocate(%state, %n, %c4)
    call @main_kernel_0(%n, ...)  ->  the arguments are stored in %state, then call @farm_launch(%state, %name, %c0)
    memref.dealloc %sum           ->  call @farm_free(%state, %data)

For a GPU or the simulator, the result is a shared library with no device code in it. For a CPU, the host function calls
its kernels directly, and is linked with them.

A failure does not leave the function early. It sets a status in `%state`, after which allocations return null and
copies and kernels are skipped, so that every buffer is still freed on the usual path.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from workers.compiler.frontend.graph.host_calls import STATE, TEXT, HostCalls
from workers.compiler.host.cpu_library import cpu_artifacts
from workers.compiler.host.launches import Launcher
from workers.compiler.host.lowering import OpLowering
from workers.compiler.host.support import support_object
from workers.compiler.host.timers import declare_timers, timers_object
from workers.compiler.ir.buffers import as_buffer, element_of, pointer_to
from workers.compiler.ir.contexts import back, to_llvm_ir
from workers.compiler.ir.core import (
    POINTER,
    Op,
    Value,
    body_of,
    host_ops,
    ops_in,
    producer_of,
    replace,
    symbol_of,
    walk,
)
from workers.compiler.ir.cpu_lowering import TO_LLVM
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.host_interface import ErrorCode
from workers.compiler.ir.marks import PERSISTENT
from workers.compiler.ir.program import Program
from workers.compiler.ir.signature import MAX_ELEMENTS, static_count
from workers.compiler.memory.stage import Loops
from workers.compiler.schedules.gpu.grid import Grid
from workers.compiler.tools import llvm, native
from workers.compiler.tools.lld import link, within_limit

_CACHE_LINE = 64
# With no tensor of more elements than this, an iteration of a loop is over quickly.
_MAX_SMALL_TENSOR = 2**16


@dataclass(frozen=True)
class HostSettings:
    triple: str
    # The kernels' indices can count this many elements, so a call with a larger tensor is refused.
    max_elements: int
    # This is the option `embed_memref_prints`: each argument and each kernel's output goes to the runtime's `print`.
    prints: bool
    # If this is set, the refusal has the code TOO_LARGE, which sends the runtime to the kernel's 64-bit variant.
    has_64bit_variant: bool = False
    # If this is set, each of a CPU's kernels is timed.
    has_timers: bool = False


@dataclass(frozen=True)
class HostCode:
    module: llvm.Module
    artifacts: dict[str, bytes]
    # The artifacts were linked from these object files, which the link step joins with other targets'.
    objects: list[bytes]
    # This is the field of metadata.json. It covers the program's temporaries and the launches' own workspaces.
    workspace_bytes: int | None

    def __str__(self) -> str:
        return str(self.module)


class CpuKernels(Protocol):
    """A program's kernels, compiled for a CPU, so that its host code can call them directly."""

    @property
    def object_file(self) -> bytes: ...


def host_for_device(loops: Loops, grids: Sequence[Grid], settings: HostSettings) -> HostCode:
    """Return host code that launches its kernels through the runtime, as the artifact `host`."""
    code = _compile(loops, grids, settings)
    library = native.shared_library(code.objects, settings.triple, computes=False)
    return dataclasses.replace(code, artifacts={"host": library})


def host_for_cpu(loops: Loops, cpu: CpuKernels, settings: HostSettings) -> HostCode:
    """Return host code that is linked with its kernels, as the artifacts `library` and `object`."""
    code = _compile(loops, None, settings)
    objects = [*code.objects, cpu.object_file]
    return dataclasses.replace(code, artifacts=cpu_artifacts(objects, settings.triple), objects=objects)


def host_object_for_cpu(loops: Loops, settings: HostSettings) -> HostCode:
    """Return a model's host code as the artifact `object`, which its assembly links with the kernels."""
    code = _compile(loops, None, settings)
    return dataclasses.replace(code, artifacts={"object": link(["--relocatable"], within_limit(code.objects))})


def _compile(loops: Loops, grids: Sequence[Grid] | None, settings: HostSettings) -> HostCode:
    """Return host code with no artifacts yet. Its objects are the function, its constants and the support library."""
    if settings.has_64bit_variant and loops.footprint.largest_static > settings.max_elements:
        # No call could use 32-bit code, so this is the 64-bit variant already.
        settings = dataclasses.replace(settings, max_elements=MAX_ELEMENTS, has_64bit_variant=False)
    program = dataclasses.replace(loops.host, module=back.copy_of(loops.host.module))
    (rewriter := _Rewriter(program, loops, grids, settings)).run()
    back.run(program.module, "canonicalize", "symbol-dce", *TO_LLVM, "canonicalize", "strip-debuginfo")
    # This code runs once for each call, and optimizing it would cost more than all of its kernels do.
    machine = llvm.Machine.baseline(settings.triple, level=0)
    module = llvm.parse(to_llvm_ir(program.module), machine)
    data = [_data_object(_data_name(program, number), each, machine) for number, each in enumerate(program.data)]
    objects = [llvm.emit_object(module, machine), *data, support_object(settings.triple)]
    objects += [timers_object(len(loops.kernels), machine)] if settings.has_timers else []
    return HostCode(module, {}, objects, loops.footprint.workspace_with(rewriter.launcher.workspace_sizes))


def _data_name(program: Program, number: int) -> str:
    return f"{program.signature.stem}_data_{number}"


def _data_object(name: str, data: bytes, machine: llvm.Machine) -> bytes:
    """Return an object file that defines one large constant."""
    escaped = "\\" + data.hex("\\")
    text = f'@{name} = hidden constant [{len(data)} x i8] c"{escaped}", align {_CACHE_LINE}'
    return llvm.emit_object(llvm.parse(text, machine), machine)


class _Rewriter:
    """Gives the program its C signature, and sends everything that it asks of the outside to the support library."""

    def __init__(self, program: Program, loops: Loops, grids: Sequence[Grid] | None, settings: HostSettings) -> None:
        """`grids` has each kernel's grid on a GPU. It is None for a CPU, whose kernels are called directly."""
        self._program = program
        self._kernels = {
            program.signature.kernel_symbol(number): (number, kernel) for number, kernel in enumerate(loops.kernels)
        }
        self._settings = settings
        # This maps each string to the global that holds it.
        self._texts: dict[str, str] = {}
        self._function = program.function
        self._first_op = ops_in(body_of(self._function))[0]
        with back.at(self._first_op):
            self._host = HostCalls(back, back.stack_words(STATE.words))
        # A CPU's host code can load from a buffer itself, which is worth it where an iteration takes nanoseconds.
        is_static = all(static_count(each) is not None for each in program.signature.arguments)
        reads_directly = grids is None and is_static and loops.footprint.largest_static <= _MAX_SMALL_TENSOR
        self.launcher = launcher = Launcher(self._host, grids, prints=settings.prints, has_timers=settings.has_timers)
        self._ops = OpLowering(self._function, self._host, self._kernels, launcher, reads_directly=reads_directly)

    def run(self) -> None:
        function = self._function
        self._declare_data()
        self._take_arguments()
        self._place_persistent_buffers()
        self._ops.rewrite_block(body_of(function))
        self._return_results()
        # These come last, since the steps above emit allocas and strings, and a copy looks for `farm.data`.
        for op in walk(function):
            if op.name == "llvm.alloca" and op.parent != function:
                self._hoist(op)
            elif op.name == "farm.data":
                with back.at(op):
                    # Since the `linalg` stage, `bytes` holds the constant's index in `program.data`.
                    name = _data_name(self._program, op.attributes["bytes"].value)
                    address = back.value("llvm.mlir.addressof", [], POINTER, global_name=f"@{name}")
                    replace(op, [as_buffer(address, op.results[0].type, [])])
            elif op.name == "func.call" and op.attributes["callee"].value == TEXT:
                with back.at(op):
                    replace(op, [self._text(op.attributes["text"].value)])
        self._host.declare_called(self._program.module)
        if self._settings.has_timers:
            with back.at(body_of(self._program.module)):
                declare_timers()
        # A model's kernels have been renamed since the host program declared them.
        for op in ops_in(body_of(self._program.module)):
            if symbol_of(op) in self._kernels:
                op.attributes["sym_name"] = back.string(self._kernels[symbol_of(op)][1].name)
        function.attributes["sym_name"] = back.string(self._program.signature.symbol)

    def _declare_data(self) -> None:
        """Declare the large constants, each of which has an object file of its own."""
        with back.at(body_of(self._program.module)):
            for number in range(len(self._program.data)):
                name, linkage = back.string(_data_name(self._program, number)), "#llvm.linkage<external>"
                back.op(
                    "llvm.mlir.global", regions=1, sym_name=name, global_type="i8", linkage=linkage, dso_local="unit"
                )

    def _take_arguments(self) -> None:
        """Replace the function's parameters by the entry's four, and make a memref of each FarmTensor argument."""
        block, host = body_of(self._function), self._host
        state, *buffers = block.arguments
        # These are the runtime's table, the geometries, the arguments and the results.
        entry_parameters = [block.add_argument(back.type(POINTER), back.location) for _ in range(4)]
        state.replace_all_uses_with(host.state)
        with back.at(self._first_op):
            too_large = ErrorCode.TOO_LARGE if self._settings.has_64bit_variant else ErrorCode.BAD_ARGUMENT
            host.run("begin", *entry_parameters, self._settings.max_elements, too_large.value)
            for number, (buffer, type_) in enumerate(zip(buffers, self._program.signature.arguments, strict=True)):
                data, shape = host.call("argument", number), host.call("argument_shape", number)
                # An unranked argument is a flat memref. A ranked one takes its dynamic sizes, which follow the rank.
                if type_.sizes is None:
                    sizes = [host.pure("element_count", shape)]
                else:
                    sizes = [back.load_word(shape, 1 + at) for at, size in enumerate(type_.sizes) if size is None]
                buffer.replace_all_uses_with(as_buffer(data, buffer.type, sizes))
                if self._settings.prints:
                    dtype = ELEMENTS[type_.element].dtype
                    host.run("print", f"argument {number}", dtype, data, host.pure("element_count", shape))
        for _ in (state, *buffers):
            block.erase_argument(0)

    def _place_persistent_buffers(self) -> None:
        """Lay the persistent buffers out in the runtime's one block, each behind a cache line for its flag."""
        if not (ops := host_ops(body_of(self._function), PERSISTENT)):
            return
        sizes = [math.prod(op.results[0].type.shape) * element_of(op.results[0]).bytes for op in ops]
        ends = list(itertools.accumulate(_CACHE_LINE * (1 + -(-size // _CACHE_LINE)) for size in sizes))
        with back.at(self._first_op):
            block = self._host.call("persistent", ends[-1])
            substitute = self._host.call("substitute", block, ends[-1])
            starts = [0, *ends[:-1]]
            addresses = [self._host.pure("persistent_buffer", block, substitute, each + _CACHE_LINE) for each in starts]
        for op, data in zip(ops, addresses, strict=True):
            with back.at(op):
                replace(op, [as_buffer(data, op.results[0].type, [])])
        with back.at(ops_in(body_of(self._function))[-1]):
            back.op("memref.dealloc", [as_buffer(substitute, back.type("memref<1xi8>"), [])])

    def _return_results(self) -> None:
        """Store each result's address in its FarmTensor, and return the call's status in their place."""
        terminator = ops_in(body_of(self._function))[-1]
        with back.at(terminator):
            for number, result in enumerate(terminator.operands):
                self._host.run("set_result", number, pointer_to(result))
            status = back.resize(self._host.call("end", len(terminator.operands)), "i32")
        terminator.erase()
        back.finish(self._function, [status])

    def _hoist(self, alloca: Op) -> None:
        """Move an `alloca` to the function's start. In a loop, each iteration would take more of the stack."""
        with back.at(body_of(self._function).operations[0]):
            count = back.clone(producer_of(alloca.operands[0])).results
            replace(alloca, [back.value("llvm.alloca", count, POINTER, elem_type="i64")])

    def _text(self, text: str) -> Value:
        """Return the address of a C string. Equal strings share one global."""
        if text not in self._texts:
            self._texts[text] = f"text_{len(self._texts)}"
            with back.at(body_of(self._program.module)):
                back.op(
                    "llvm.mlir.global",
                    regions=1,
                    sym_name=back.string(self._texts[text]),
                    global_type=f"!llvm.array<{len(text.encode()) + 1} x i8>",
                    value=back.string(text + "\0"),
                    linkage="#llvm.linkage<private>",
                    constant="unit",
                )
        return back.value("llvm.mlir.addressof", [], POINTER, global_name=f"@{self._texts[text]}")
