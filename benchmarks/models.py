"""A model of forty distinct layers: what an edit and a second worker cost, and what 64 cores would."""

import contextlib
import json
import sqlite3
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import TARGETS, timed_build, verdict
from benchmarks.transformer import BATCH, TOKENS, WIDTH, layer_shapes, model
from tests.support import write_project
from tests.workers.compiler.xla import jax

HEADS, EDITED_LAYER = range(2, 42), 20
ROUNDS, MANY_CORES = 3, 64


def source(activations: list[Any]) -> str:
    """Export the model, with one activation for each layer."""
    shapes = [layer_shapes(heads) for heads in HEADS]
    given = jax.ShapeDtypeStruct((BATCH, TOKENS, WIDTH), np.float32)
    return str(jax.export.export(jax.jit(lambda x, layers: model(x, layers, activations)))(given, shapes).mlir_module())


def kernels_in(outcome: dict[str, Any], state: str) -> list[dict[str, Any]]:
    return [kernel for shard in outcome["results"] for kernel in shard["kernels"] if kernel["state"] == state]


def edit(scratch: Path, original: str, edited: str) -> bool:
    home = scratch / "edit"
    cold, built = timed_build(home, write_project(scratch / "project", {"model": original}, TARGETS))
    seconds, rebuilt = timed_build(home, write_project(scratch / "project", {"model": edited}, TARGETS))
    compiled = kernels_in(rebuilt, "compiled")
    print(f"Four targets: {len(kernels_in(built, 'compiled'))} kernels in {cold:.1f} s, and then {seconds:.1f} s")
    # The activation is the epilogue of a matmul, so that kernel is the one to compile.
    is_only_the_edit = ["stablehlo.maximum" in kernel["ops"] for kernel in compiled] == [True] * len(TARGETS)
    figure = f"{len(compiled)} kernels compiled, in {seconds / cold:.1%} of the cold time"
    return verdict("one layer's activation", figure, is_only_the_edit and seconds <= cold / 4)


def workers(scratch: Path, original: str) -> bool:
    project = write_project(scratch / "project", {"model": original}, TARGETS[:1])
    rounds = [
        [timed_build(scratch / f"{count} workers {number}", project, "--jobs", count)[0] for count in (1, 2)]
        for number in range(ROUNDS)
    ]
    one, two = map(statistics.median, zip(*rounds, strict=True))
    print(f"One target: {one:.1f} s on one worker, and {two:.1f} s on two")
    project_onto_many_cores(scratch / f"1 workers {ROUNDS - 1}", rounds[-1][0])
    return verdict("two workers", f"{one / two:.2f} times as fast as one", one / two >= 1.6)


def project_onto_many_cores(home: Path, wall_seconds: float) -> None:
    """Work out, from the recorded time of each task of a build on one worker, how long it would take on many."""
    with contextlib.closing(sqlite3.connect(home / "index.sqlite")) as index:
        rows = [
            (json.loads(parts), seconds) for parts, seconds in index.execute("SELECT parts, seconds FROM entry_details")
        ]
    (plan,), (host,), kernels, (total,) = (
        [seconds for parts, seconds in rows if part in parts] for part in ("source", "host", "kernel", "ir")
    )
    assembly, rest = total - plan - host - sum(kernels), wall_seconds - total
    # Each piece goes, longest first, to the core that is free soonest.
    cores = [0.0] * MANY_CORES
    for seconds in sorted([host, *kernels], reverse=True):
        cores[cores.index(min(cores))] += seconds
    print(
        f"Plan {plan:.2f} s, host code {host:.2f} s, {len(kernels)} kernels {sum(kernels):.2f} s (the longest "
        f"{max(kernels):.2f} s), assembly {assembly:.2f} s, start-up and coordination {rest:.2f} s. "
        f"On {MANY_CORES} cores: {rest + plan + max(cores) + assembly:.2f} s"
    )


def main() -> None:
    activations = [jax.nn.gelu] * len(HEADS)
    original = source(activations)
    activations[EDITED_LAYER] = jax.nn.relu
    with tempfile.TemporaryDirectory() as scratch:
        verdicts = [edit(Path(scratch), original, source(activations)), workers(Path(scratch), original)]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
