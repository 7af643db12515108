"""The flags that several commands share, as Typer annotations.

Unless its annotation spells out a name, a flag is named after the parameter that uses it.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from farm.errors import UsageError
from farm.spec.kernels import parse_options
from workers.spec.options import Options

Manifest = Annotated[Path, typer.Argument(help="The manifest, or its folder.")]
Targets = Annotated[list[str] | None, typer.Option("--targets", "--target", "-t", help="Such as sm_80,gfx942.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", file_okay=False, help="Write a folder per kernel here.")]
Weights = Annotated[
    list[Path] | None, typer.Option(help="A .safetensors or .npz file. Default: the one beside the source.")
]
TuningFile = Annotated[Path | None, typer.Option("--tuning", help="Take the winners from this file of `farm tune`.")]
Link = Annotated[Path | None, typer.Option(file_okay=False, help="Write libraries and headers for C here.")]
DumpStages = Annotated[Path | None, typer.Option(file_okay=False, help="Write the IR after each stage here.")]
Jobs = Annotated[
    int | None, typer.Option("--jobs", "-j", min=1, max=1024, help="Compile processes. Default: the cores.")
]
Server = Annotated[str | None, typer.Option(help="Use this farm, not this machine. Default: FARM_SERVER.")]
Store = Annotated[str | None, typer.Option(help="A folder, or s3://BUCKET/PREFIX. Default: FARM_STORE, or FARM_HOME.")]
Db = Annotated[str | None, typer.Option(help="sqlite:///PATH or postgresql://…. Default: FARM_DB, or a local file.")]
Json = Annotated[bool, typer.Option("--json", help="Print the outcome as one JSON object.")]
Priority = Annotated[
    int, typer.Option(min=-100, max=100, help="On a server, higher runs first. Above 0 takes the scope 'priority'.")
]

CachedOnly = Annotated[bool, typer.Option("--cached-only", help="Compile nothing, and fail on any miss.")]
Check = Annotated[bool, typer.Option("--check", help="Compile everything again here, and compare the bytes.")]
ReadOnly = Annotated[bool, typer.Option("--read-only", help="Take the server's hits, and compile the rest here.")]
Fallback = Annotated[Literal["local"] | None, typer.Option(help="Build here if the server cannot be used.")]
Junit = Annotated[Path | None, typer.Option(dir_okay=False, help="Write a JUnit report here.")]

MaxSize = Annotated[str | None, typer.Option(help="The cache's budget, such as 500MB. Default: 50GiB.")]
Grace = Annotated[str | None, typer.Option(help="Whatever was used within this time is not evicted. Default: 1h.")]
KeepJobs = Annotated[str | None, typer.Option(help="How long a finished job is kept. Default: 7d.")]

# These are keys of CUDA C++. `cuda_keys` collects them.
Define = Annotated[
    list[str] | None, typer.Option("--define", "-D", help="NAME=VALUE for CUDA C++. Each value of a name is a variant.")
]
IncludeDir = Annotated[list[Path] | None, typer.Option("--include-dir", "-I", help="A folder of headers for CUDA C++.")]
Instantiate = Annotated[
    list[str] | None, typer.Option(help="A CUDA C++ kernel, such as 'scale<float>'. Each is a variant.")
]
CudaFlag = Annotated[list[str] | None, typer.Option(help="A flag for NVRTC, as in --cuda-flag=--use_fast_math.")]

# The rest are compile options. `options_from` collects each whose parameter is named like a field of `Options`.
Entry = Annotated[str | None, typer.Option(help="The function to compile.")]
TileSizes = Annotated[str | None, typer.Option(help="Threads per block.")]
UnrollFactors = Annotated[str | None, typer.Option(help="Elements per thread, or bytes per thread as in 16B.")]
MaxSupportedRank = Annotated[int | None, typer.Option(help="Of an unranked broadcast, after merging. Default: 5.")]
EnableFtz = Annotated[bool, typer.Option("--enable-ftz", help="Flush f32 subnormals to zero.")]
Index64Bit = Annotated[bool, typer.Option("--index-64bit", help="Allow more than 2^31-1 elements on a GPU.")]
Device = Annotated[list[str] | None, typer.Option(help="Override the device description: NAME=VALUE.")]
HostTriple = Annotated[str | None, typer.Option(help="The CPU for a GPU kernel's host code. Default: this one.")]
ArgumentShapes = Annotated[str | None, typer.Option(help="Compile for these shapes only, as in '0=[4,?],1=[]'.")]
ArgumentValues = Annotated[str | None, typer.Option(help="Compile for these small integers only, as in '1=[1,0]'.")]
Jit = Annotated[bool, typer.Option("--jit", help="Compile at the first call, for the device that is there.")]
JitI64 = Annotated[
    bool, typer.Option("--jit-i64-indexed-for-large-tensors", help="Compile 64-bit code when a call needs it.")
]
Specialize = Annotated[str | None, typer.Option(help="To each call's `shapes` or `values`. Default: as `needed`.")]
MaxVariants = Annotated[int | None, typer.Option(help="That a JIT kernel keeps. Default: 16.")]
Vectorize = Annotated[bool, typer.Option(help="Use a CPU's vectors.")]
VectorSize = Annotated[int | None, typer.Option(help="Lanes in a vector. Default: a register's worth.")]
Peel = Annotated[bool | None, typer.Option(help="Give a loop's last, short run its own code. Default: by kernel.")]
FuseFill = Annotated[bool, typer.Option(help="Start a reduction from its initial value, not from a filled buffer.")]
Reduction1dTileSize = Annotated[int | None, typer.Option(help="Terms that a reduction along rows takes at once.")]
Reduction2dTileSizes = Annotated[str | None, typer.Option(help="ROWS,COLUMNS of a tile, for a reduction down columns.")]
CodegenTranspose = Annotated[bool, typer.Option(help="Transpose by blocks, in registers.")]
ApproximateMath = Annotated[bool, typer.Option(help="Vector polynomials for f32 functions, in place of libm.")]
Multithread = Annotated[bool, typer.Option(help="Share large tensors among the cores.")]
PackWeights = Annotated[bool, typer.Option(help="Keep a copy of each weight that is laid out for its matmul.")]
Emulate = Annotated[bool, typer.Option("--emulate", help="Make a GPU target's final code run on the CPU too.")]
EmbedMemrefPrints = Annotated[bool, typer.Option("--embed-memref-prints", help="Print buffers as the kernel runs.")]
PrintPtx = Annotated[bool, typer.Option("--print-ptx", help="Print the PTX to standard error.")]
PrintLlvmir = Annotated[bool, typer.Option("--print-llvmir", help="Print the LLVM IR to standard error.")]


def cuda_keys(
    defines: list[str] | None,
    include_dirs: list[Path] | None,
    instantiations: list[str] | None,
    flags: list[str] | None,
) -> dict[str, Any]:
    """Return the keys that a manifest would have for these flags, without those that were not given."""
    values: dict[str, list[str]] = {}
    for name, has_value, value in (each.partition("=") for each in defines or ()):
        values.setdefault(name, []).append(value if has_value else "1")
    table = {name: each if len(each) > 1 else each[0] for name, each in values.items()}
    keys = {"defines": table, "include_dirs": include_dirs, "instantiations": instantiations, "flags": flags}
    return {key: value for key, value in keys.items() if value}


def options_from(context: typer.Context) -> Options:
    """Build `Options` from those of a command's flags that are compile options."""
    given: dict[str, Any] = {name: value for name, value in context.params.items() if name in Options.model_fields}
    pairs = [pair.partition("=") for each in given.pop("device", None) or () for pair in each.split(",")]
    if not all(value.strip().isdecimal() for _, _, value in pairs):
        raise UsageError("--device takes NAME=NUMBER, such as max_threads_per_block=512")
    device = {name.strip(): int(value) for name, _, value in pairs}
    return parse_options({"device": device, **{name: value for name, value in given.items() if value is not None}})
