"""A transformer from JAX, built cold for two GPUs: beside iree-compile, and with ten times the layers."""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cold import iree_command
from benchmarks.library import peak_memory
from benchmarks.measuring import CORES, timed_build, verdict
from tests.support import write_project
from tests.workers.compiler.xla import jax

TARGETS = ("sm_80", "gfx942")
BATCH, TOKENS, WIDTH, HEAD = 4, 128, 768, 64
ROUNDS = 7
jnp = jax.numpy


def normalized(x: Any) -> Any:
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def model(x: Any, layers: list[tuple[Any, ...]], activations: Sequence[Any] = ()) -> Any:
    """Apply the layers. Those for which `activations` has no function use GELU."""
    for (into_heads, out_of_heads, up, down), activation in itertools.zip_longest(layers, activations):
        query, key, value = jnp.unstack((normalized(x) @ into_heads).reshape(BATCH, TOKENS, 3, -1, HEAD), axis=2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / HEAD**0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(TOKENS, dtype=bool), scores, -1e9))
        x += jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(BATCH, TOKENS, -1) @ out_of_heads
        x += (activation or jax.nn.gelu)(normalized(x) @ up) @ down
    return normalized(x)


def layer_shapes(heads: int) -> tuple[Any, ...]:
    inner = heads * HEAD
    shapes = ((WIDTH, 3 * inner), (inner, WIDTH), (WIDTH, 4 * inner), (4 * inner, WIDTH))
    return tuple(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)


def exported(heads: list[int]) -> str:
    """The source of a model with one layer for each entry of `heads`, which also sets that layer's width."""
    given = jax.ShapeDtypeStruct((BATCH, TOKENS, WIDTH), np.float32)
    return str(jax.export.export(jax.jit(model))(given, list(map(layer_shapes, heads))).mlir_module())


def build(folder: Path, heads: list[int]) -> tuple[float, int]:
    """Build the model cold. Return the seconds that it took, and the compile process's peak memory."""
    seconds, _ = timed_build(folder / "home", write_project(folder, {"model": exported(heads)}, TARGETS))
    memory = peak_memory(folder / "home")
    print(f"{len(heads)} layers, {len(set(heads))} shapes: {seconds:.1f} s, {memory / 1e6:.0f} MB")
    return seconds, memory


def build_with_iree(source: Path) -> float:
    started = time.perf_counter()
    with ThreadPoolExecutor(CORES) as threads:
        commands = (iree_command(source, target) for target in TARGETS)
        list(threads.map(lambda command: subprocess.run(command, check=True, capture_output=True), commands))
    print(f"iree-compile: {(seconds := time.perf_counter() - started):.1f} s")
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        alike, few, many = (Path(scratch, name) for name in ("alike", "few", "many"))
        folders = [alike / str(number) for number in range(ROUNDS)]
        rounds = [(build(each, [12] * 12)[0], build_with_iree(each / "model.mlir")) for each in folders]
        seconds, peer = map(statistics.median, zip(*rounds, strict=True))
        print(f"Medians: farm build {seconds:.2f} s, iree-compile {peer:.2f} s")
        small, large = build(few, list(range(2, 6))), build(many, list(range(2, 42)))
    slowing, growth = (after / before for before, after in zip(small, large, strict=True))
    verdicts = [
        verdict("twelve layers", f"{peer / seconds:.1f} times as fast as iree-compile", peer / seconds >= 4),
        verdict(
            "ten times the layers", f"{slowing:.1f} times the time, {growth:.1f} the memory", max(slowing, growth) <= 12
        ),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
