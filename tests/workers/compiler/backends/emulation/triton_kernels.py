"""Compiles kernels with Triton, and prints their code as JSON.

Each argument is KERNEL:GPU:BITS, such as softmax:sm_80:32.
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

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "gfx1100": GPUTarget("hip", "gfx1100", 32),
}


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
def matmul(a, b, out, columns, BLOCK: tl.constexpr):
    places = tl.arange(0, 32)[:, None] * columns + tl.arange(0, 32)[None, :]
    tl.store(out + places, tl.dot(tl.load(a + places), tl.load(b + places)))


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


def compiled(name, gpu, bits):
    kernel, target = globals()[name], TARGETS[gpu]
    pointers = len(kernel.arg_names) - 2
    types = dict(zip(kernel.arg_names, [*[f"*fp{bits}"] * pointers, "i32", "constexpr"], strict=True))
    aligned = {(at,): [["tt.divisibility", 16]] for at in range(pointers)}
    built = triton.compile(ASTSource(kernel, types, {"BLOCK": 1024}, aligned), target=target)
    is_amd = target.backend == "hip"
    return {
        "code": with_older_literals(built.asm["llir"]) if is_amd else built.asm["ptx"],
        "lanes": target.warp_size if is_amd else None,
        "threads": built.metadata.num_warps * target.warp_size,
        "shared": built.metadata.shared,
    }


if __name__ == "__main__":
    print(json.dumps({each: compiled(*each.split(":")) for each in sys.argv[1:]}))
