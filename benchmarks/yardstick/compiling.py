"""Compiles a case with the farm or with Triton, and returns the decoded kernels with their launches, or the time."""

import contextlib
import functools
import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import farm
from benchmarks.measuring import BIN
from benchmarks.yardstick.amdgcn import decode_assembly
from benchmarks.yardstick.cases import TritonKernel
from benchmarks.yardstick.host_calls import record_launches
from benchmarks.yardstick.sass import decode_cubin
from benchmarks.yardstick.warps import Function, Launch
from cache.index.schema import canonical_forms
from cache.maintenance.purge import purge
from cache.records import NAMESPACES
from farm.cache_access.connections import connect_cache
from farm.spec.locations import locate
from farm.spec.settings import Settings


@dataclass(frozen=True)
class LaunchedKernel:
    function: Function
    launch: Launch
    dynamic_shared_bytes: int


def _is_amd(target: str) -> bool:
    return target.startswith("gfx")


@contextlib.contextmanager
def _built(source: str, target: str, *flags: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield a temporary folder that holds the program, and the target's description."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "case.mlir").write_text(source)
        command = [str(BIN / "farm"), "compile", "case.mlir", "-t", target, "-o", "out", *flags]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stdout + done.stderr)
        folder = Path(scratch, "out", "case")
        yield folder, json.loads((folder / "metadata.json").read_text())["targets"][target]


def farm_kernels(source: str, target: str) -> list[LaunchedKernel]:
    """Return a kernel for each launch."""
    # No tool of ours disassembles an hsaco, so this reads the assembly that LLVM prints in the same stage.
    with _built(source, target, *(("--dump-stages", "stages") if _is_amd(target) else ())) as (folder, described):
        if _is_amd(target):
            functions = decode_assembly(next(folder.parent.parent.glob("stages/**/*-device.s")).read_text())
        else:
            functions = decode_cubin((folder / described["files"]["cubin"]).read_bytes())
        launches = record_launches(folder, described, {name: len(each.parameters) for name, each in functions.items()})
    dynamic = {each["name"]: each["dynamic_shared_memory"] for each in described["device_functions"]}
    return [LaunchedKernel(functions[name], launch, dynamic[name]) for name, launch in launches]


def count_launches(source: str, target: str) -> int:
    with _built(source, target) as (folder, described):
        return len(record_launches(folder, described, {}))


def _compile_with_triton(kernel: TritonKernel, target: str) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from benchmarks.yardstick import triton_kernels

    function = getattr(triton_kernels, kernel.function)
    tensors = [name for name in function.arg_names if name not in kernel.constants]
    types = [f"tensordesc<fp16[{rows}, {columns}]>" for rows, columns in kernel.blocks] or ["*fp16"] * len(tensors)
    signature = dict(zip(tensors, types, strict=True)) | dict.fromkeys(kernel.constants, "constexpr")
    # These are what Triton's JIT would find out from aligned tensors of under 2 GiB.
    hints = [["tt.divisibility", 16], *([["tt.pointer_range", 32]] if _is_amd(target) else [])]
    attributes = {} if kernel.blocks else {(position,): hints for position in range(len(tensors))}
    gpu = GPUTarget("hip", target, 64) if _is_amd(target) else GPUTarget("cuda", int(target[3:].rstrip("a")), 32)
    source = ASTSource(function, signature, dict(kernel.constants), attributes)
    return triton.compile(source, target=gpu, options=dict(kernel.options))


def triton_kernel(kernel: TritonKernel, target: str) -> LaunchedKernel:
    compiled = _compile_with_triton(kernel, target)
    functions = decode_assembly(compiled.asm["amdgcn"]) if _is_amd(target) else decode_cubin(compiled.asm["cubin"])
    function = functions[kernel.function]
    # Every argument is an address, and none decides a branch or a place in shared memory.
    launch = Launch(kernel.grid, compiled.metadata.num_warps * function.warp_size, [0] * len(function.parameters))
    return LaunchedKernel(function, launch, compiled.metadata.shared)


def farm_seconds(source: str, target: str) -> float:
    """Time a compile from the source to the binaries, host code included, with an empty cache."""
    cache = _farm_cache()
    purge(cache, namespaces=NAMESPACES)
    # The index also remembers the key of each source that it has parsed.
    with cache.database.writing() as connection:
        connection.execute(canonical_forms.delete())
    started = time.perf_counter()
    assert not farm.compile(source, target).cached
    return time.perf_counter() - started


@functools.cache
def _farm_cache() -> Any:
    return connect_cache(locate(Settings.read()))


def triton_seconds(kernel: TritonKernel, target: str) -> float:
    """Time a compile from the Python function to the binary, with an empty cache. It builds no launcher."""
    from triton import knobs

    with tempfile.TemporaryDirectory() as empty, knobs.cache.scope():
        knobs.cache.dir = empty
        started = time.perf_counter()
        _compile_with_triton(kernel, target)
        return time.perf_counter() - started
