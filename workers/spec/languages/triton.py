"""Triton, and the settings that one shard of it is compiled with. docs/inputs/triton.md describes them.

Triton's IR differs from vendor to vendor, so it is the shard's one file. The source itself only names the function.
"""

import re
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictBool, StrictInt

from workers.spec.hardware import Target
from workers.spec.languages.language import Language, in_order

IR_FILE = "kernel.ttir"
# Triton, and the LLVM inside it, read the environment variables whose names match this.
KNOBS = r"(TRITON|MLIR|LLVM|AMDGCN|NVPTX|PTXAS|DISABLE_(LLVM|MMA|PTXAS)|ALLOW_LHS_TMEM|USE_IR)_\w*"
# These are the only options that Triton's back ends are given, each with its type. None names a file or a flag.
OPTIONS: dict[str, type] = {
    **dict.fromkeys(("num_warps", "num_stages", "num_ctas", "maxnreg"), int),
    **dict.fromkeys(("waves_per_eu", "matrix_instr_nonkdim", "kpack"), int),
    **dict.fromkeys(("enable_fp_fusion", "enable_reflect_ftz", "allow_flush_denorm", "sched4reg", "clc"), bool),
    **dict.fromkeys(("debug", "sanitize_overflow", "launch_cooperative_grid", "launch_pdl"), bool),
}
# A type of Triton's signatures has this name in NumPy. NumPy has no `fp8e4b15`, so that is taken as bytes.
DTYPES = {f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
DTYPES |= {"i1": "bool", "u1": "bool", "bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
DTYPES |= {"fp8e4nv": "float8_e4m3fn", "fp8e5": "float8_e5m2", "fp8e4b8": "float8_e4m3fnuz"}
DTYPES |= {"fp8e5b16": "float8_e5m2fnuz", "fp8e4b15": "uint8"}
_OLDEST_CAPABILITY, _NEWER_ASSEMBLER_FROM = 70, 90

_Text = Annotated[str, Field(max_length=1024)]
_Int = Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)]
_Path = Annotated[str, Field(max_length=4096)]
_Count = Annotated[StrictInt, Field(ge=1, lt=2**63)]
_Number = StrictBool | _Int | Annotated[float, Field(strict=True, allow_inf_nan=False)]


def check_options(options: dict[str, bool | int]) -> dict[str, bool | int]:
    for name, value in options.items():
        if name not in OPTIONS:
            raise ValueError(f"{name[:80]!a} is not among the options that Triton may be given: {', '.join(OPTIONS)}")
        if type(value) is not OPTIONS[name] or not 0 <= value <= 1024:
            raise ValueError(f"`{name}` is {'true or false' if OPTIONS[name] is bool else 'a number from 0 to 1024'}")
    return dict(sorted(options.items()))


def triton_target(target: Target) -> tuple[str, int | str, int]:
    """Return the fields of Triton's `GPUTarget`: its back end, its architecture and its warp size."""
    assert target.device
    if target.backend.vendor == "NVIDIA":
        return "cuda", int(re.sub(r"\D", "", target.name)), target.device.warp_size
    return "hip", target.processor, target.device.warp_size


def stamps_files(target: Target) -> bool:
    """Whether Triton uses its older assembler, which records the time and the size of each file that has a line."""
    backend, architecture, _ = triton_target(target)
    return backend == "cuda" and int(architecture) < _NEWER_ASSEMBLER_FROM


class Argument(BaseModel):
    """An argument that is not a `tl.constexpr`, and what the code assumes of it. A tuple has one for each element."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    name: _Text
    # This is as Triton's signatures have it. With `constexpr`, the code has the value built in and takes no parameter.
    type: _Text
    # An integer, or a pointer's address, is a multiple of this.
    multiple_of: Literal[1, 16] = 1
    # The tensor is smaller than 2 GiB.
    is_small: bool = False
    # The code is right only for the value that Python spells so.
    value: _Text | None = None


class Triton(Language):
    title: ClassVar = "Triton"
    suffixes: ClassVar = (".py",)
    source_suffix: ClassVar = "txt"
    vendors: ClassVar = ("NVIDIA", "AMD")
    front_end: ClassVar = "farm.frontends.triton.front_end:TritonFrontEnd"
    compiler: ClassVar = "workers.languages.triton.compiler:compile_triton"
    is_preloaded: ClassVar = True
    sources: ClassVar = ("spec/languages/triton.py", "languages/triton")
    # Its wheel holds its own LLVM, assemblers, linker and device libraries.
    packages: ClassVar = ("triton",)
    options: ClassVar = frozenset({"tuning"})

    name: Literal["triton"] = "triton"
    # This version of Triton made the IR, which has no stable form between versions.
    version: _Text = ""
    function: _Text = ""
    arguments: Annotated[tuple[Argument, ...], Field(max_length=4096)] = ()
    # The IR has these built in already. They are here for whoever launches the kernel.
    constants: Annotated[dict[_Text, _Number | _Text], Field(max_length=1024), AfterValidator(in_order)] = Field(
        default={}
    )
    backend_options: Annotated[dict[str, StrictBool | StrictInt], AfterValidator(check_options)] = Field(default={})
    has_line_info: bool = True
    # The line information gives these times and sizes to the files that it names, where `stamps_files` holds.
    file_stamps: Annotated[dict[_Path, tuple[_Count, _Count]], Field(max_length=4096), AfterValidator(in_order)] = (
        Field(default={})
    )
    # These are formulas of the constants and the arguments, one for each dimension. Only a client evaluates them.
    grid: Annotated[tuple[_Text, ...], Field(max_length=3)] = ()
    # A kernel with candidates is timed on these: a number or a tensor's shape, by the argument's name.
    examples: Annotated[dict[_Text, _Number | tuple[_Int, ...]], Field(max_length=4096), AfterValidator(in_order)] = (
        Field(default={})
    )
    # The client found this function's entry in the option `tuning` among its candidates, and made the IR with it.
    is_tuned: bool = False

    @classmethod
    def refusal_of(cls, target: Target) -> str | None:
        if refusal := super().refusal_of(target):
            return refusal
        backend, architecture, _ = triton_target(target)
        if backend == "cuda" and int(architecture) < _OLDEST_CAPABILITY:
            return f"Triton builds for sm_{_OLDEST_CAPABILITY} and later, and {target.name} is older"
        if target.kind == "ptx" or (backend == "cuda" and target.name.endswith("f")):
            return f"Triton makes a cubin for one architecture, such as sm_{architecture}, and {target.name} is not one"
        return None

    def client_versions(self) -> dict[str, str]:
        return {"triton": self.version}
