"""Compiles kernels with Triton, and prints their code as JSON.

Each argument is KERNEL:GPU:TYPE, such as softmax:sm_80:32 or matmul:gfx942:bf16.
This is a program of its own so that Triton's LLVM stays out of the tests' processes.
"""

import json
import re
import struct
import sys

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

# These are Triton's names for the types of a matmul's operands, and the types of their sums where those are not f32.
OPERANDS = {"f64": "fp64", "f32": "fp32", "tf32": "fp32", "f16": "fp16", "bf16": "bf16", "i8": "i8"}
OPERANDS |= {"f8E4M3FN": "fp8e4nv", "f8E5M2": "fp8e5", "f8E4M3FNUZ": "fp8e4b8", "f8E5M2FNUZ": "fp8e5b16"}
SUMS = {"f64": "fp64", "i8": "i32"}


@triton.jit
def softmax(x, out, columns, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    places, is_inside = tl.program_id(0) * columns + at, at < columns
    row = tl.load(x + places, mask=is_inside, other=-float("inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(out + places, powers / tl.sum(powers, 0), mask=is_inside)


@triton.jit
def layer_norm(x, scale, bias, out, columns, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    places, is_inside = tl.program_id(0) * columns + at, at < columns
    row = tl.load(x + places, mask=is_inside, other=0).to(tl.float32)
    centred = tl.where(is_inside, row - tl.sum(row, 0) / columns, 0)
    normal = centred * tl.rsqrt(tl.sum(centred * centred, 0) / columns + 1e-5)
    tl.store(out + places, normal * tl.load(scale + at, is_inside) + tl.load(bias + at, is_inside), mask=is_inside)


@triton.jit
def matmul(a, b, out, n, k, BLOCK: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr):
    rows, columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((BLOCK, BLOCK), out.dtype.element_ty)
    for start in range(0, k, STEP):
        at = start + tl.arange(0, STEP)
        left = tl.load(a + rows[:, None] * k + at[None, :], mask=at[None, :] < k, other=0.0)
        right = tl.load(b + at[:, None] * n + columns[None, :], mask=at[:, None] < k, other=0.0)
        sums = tl.dot(left, right, sums, input_precision=PRECISION, out_dtype=out.dtype.element_ty)
    tl.store(out + rows[:, None] * n + columns[None, :], sums)


def with_older_literals(code):
    """Triton's LLVM is newer than ours, and spells floats in ways that ours cannot read."""

    def respelled(match):
        text = match[0]
        if text.startswith("f0x"):
            number = np.frombuffer(bytes.fromhex(text[3:]), f">f{len(text[3:]) // 2}")[0]
        else:
            number = np.float32(text.replace("qnan", "nan"))
        return "0x" + struct.pack(">d", number).hex()

    return re.sub(r"(?<= )(f0x\w+|[-+](inf|qnan)|-?\d\.\d+e[-+]\d+)\b", respelled, code)


def target_of(gpu):
    if gpu.startswith("sm_"):
        return GPUTarget("cuda", int(gpu[3:]), 32)
    return GPUTarget("hip", gpu, 64 if gpu.startswith("gfx9") else 32)


def source_of(kernel, types, constants, aligned):
    """The first `aligned` arguments are multiples of 16. Triton 3.2 has another way to say so."""
    signature = dict(zip(kernel.arg_names, types, strict=False))
    if triton.__version__.startswith("3.2."):
        from triton.backends.compiler import AttrsDescriptor

        hints = {"arg_properties": {"tt.divisibility": list(range(aligned)), "tt.equal_to": []}}
        return ASTSource(kernel, signature, constants, AttrsDescriptor.from_dict(hints | {"cls": "AttrsDescriptor"}))
    attributes = {(at,): [["tt.divisibility", 16]] for at in range(aligned)}
    return ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants, attributes)


def compiled(name, gpu, type_):
    kernel, target, options = globals()[name], target_of(gpu), {}
    is_amd = target.backend == "hip"
    if name == "matmul":
        types = [*[f"*{OPERANDS[type_]}"] * 2, f"*{SUMS.get(type_, 'fp32')}", "i32", "i32"]
        step = 64 if type_ == "i8" else 16 if type_ in ("f64", "f32", "tf32") else 32
        constants = {"BLOCK": 32, "STEP": step, "PRECISION": "tf32" if type_ == "tf32" else "ieee"}
        source = source_of(kernel, types, constants, len(types))
        options = {"num_stages": 3} | ({"matrix_instr_nonkdim": 16} if is_amd else {})
    else:
        pointers = len(kernel.arg_names) - 2
        source = source_of(kernel, [*[f"*fp{type_}"] * pointers, "i32"], {"BLOCK": 1024}, pointers)
    built = triton.compile(source, target=target, options=options)
    return {
        "code": with_older_literals(built.asm["llir"]) if is_amd else built.asm["ptx"],
        "threads": built.metadata.num_warps * target.warp_size,
        "shared": built.metadata.shared,
    }


if __name__ == "__main__":
    print(json.dumps({each: compiled(*each.split(":")) for each in sys.argv[1:]}))
