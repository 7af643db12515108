"""Configurations of examples/triton's four kernels for four GPUs, on the farm and by `triton.compile` alone.

The peer is one process of unchanged Triton with an empty cache. Each side makes every binary, and writes it to Triton's
cache. The farm's are built with `line_info = "absolute"`, so that they name the same paths and can be compared whole.
Each binary that differs is named, and both sides' entries of Triton's cache are copied to `--keep`. Triton's own result
can depend on the state of its heap, so it then compiles that one again, and the farm's must be among its results.
"""

import argparse
import hashlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.measuring import timed_build, verdict

EXAMPLE = Path(__file__).parent.parent / "examples" / "triton"
TARGETS = {
    "sm_80": ("cuda", 80, 32),
    "sm_90": ("cuda", 90, 32),
    "gfx942": ("hip", "gfx942", 64),
    "gfx1100": ("hip", "gfx1100", 32),
}
NEEDED_RATIO, MOST_UNCHANGED = 1.8, 0.02
HALVES, SIZE = "*fp16", "i32:16"
SIGNATURES = {
    "matmul": {"a": HALVES, "b": HALVES, "c": HALVES, "M": SIZE, "N": SIZE, "K": SIZE},
    "softmax": {"x": HALVES, "y": HALVES, "rows": SIZE, "columns": SIZE},
    "layer_norm": dict.fromkeys(("x", "scale", "bias", "y"), HALVES)
    | {"rows": SIZE, "columns": SIZE, "epsilon": "fp32"},
    "attention": {"q": HALVES, "k": HALVES, "v": HALVES, "out": HALVES, "length": SIZE},
}
ROWS = {"BLOCK": [128, 256, 512, 1024, 2048, 4096, 8192], "num_warps": [4, 8]}
# These multiply into 48, 14, 14 and 24 configurations.
LISTS = {
    "matmul": {
        "BLOCK_M": [32, 64],
        "BLOCK_N": [32, 64, 128],
        "BLOCK_K": [16, 32],
        "num_warps": [4, 8],
        "num_stages": [2, 3],
    },
    "softmax": ROWS,
    "layer_norm": ROWS | {"HAS_BIAS": [True]},
    "attention": {
        "HEAD": [32],
        "CAUSAL": [False, True],
        "BLOCK_M": [32, 64],
        "BLOCK_N": [16, 32, 64],
        "num_stages": [1, 2],
    },
}


def configurations(count: int) -> list[tuple[str, dict[str, Any]]]:
    """Return this many functions with their constants and options, spread evenly over the hundred."""
    listed = [
        (function, dict(zip(lists, chosen, strict=True)))
        for function, lists in LISTS.items()
        for chosen in itertools.product(*lists.values())
    ]
    return [listed[(2 * number + 1) * len(listed) // (2 * count)] for number in range(count)]


def manifest(chosen: list[tuple[str, dict[str, Any]]]) -> str:
    def table(values: dict[str, Any]) -> str:
        return f"{{ {', '.join(f'{name} = {json.dumps(value)}' for name, value in values.items())} }}"

    tables = [
        f'[[kernel]]\nsource = "kernels.py"\nfunction = "{function}"\nline_info = "absolute"\n'
        f"signature = {table(SIGNATURES[function])}\nconfigs = [{', '.join(table(each) for _, each in group)}]\n"
        for function, group in itertools.groupby(chosen, lambda each: each[0])
    ]
    return "\n".join([f"targets = {list(TARGETS)}", *tables])


def compile_alone(project: Path, count: int, numbers: list[int]) -> None:
    """Print the target and the digest of each of these binaries, which are numbered as the farm's shards are."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    sys.path.insert(0, str(project))
    import kernels

    shards = list(itertools.product(configurations(count), TARGETS.items()))
    for (name, given), (target, fields) in map(shards.__getitem__, numbers):
        function, signature = getattr(kernels, name), SIGNATURES[name]
        while not isinstance(function, triton.JITFunction):
            function = function.fn
        # The JIT marks every ordinary tensor, and every multiple of 16, like this.
        divisible = [["tt.divisibility", 16]]
        marks = {SIZE: divisible, HALVES: divisible + [["tt.pointer_range", 32]] * (fields[0] == "hip")}
        attributes = {(at,): marks[type_] for at, type_ in enumerate(signature.values()) if type_ in marks}
        constants = {key: value for key, value in given.items() if key in function.arg_names}
        types = {key: type_.partition(":")[0] for key, type_ in signature.items()}
        source = ASTSource(function, types | dict.fromkeys(constants, "constexpr"), constants, attributes)
        binary = triton.compile(source, target=GPUTarget(*fields), options=given).kernel
        print(target, hashlib.sha256(binary).hexdigest())


def run_alone(project: Path, count: int, numbers: Iterable[int], **variables: str) -> list[str]:
    command = [sys.executable, "-m", __spec__.name, "--size", str(count), "--alone", project, *map(str, numbers)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, env=os.environ | variables)
    return done.stdout.splitlines()


def other_results(project: Path, count: int, number: int) -> set[str]:
    """Return what Triton makes of one shard in a few more tries, with and without malloc's cache of freed blocks."""
    variables = {"TRITON_ALWAYS_COMPILE": "1", "TRITON_CACHE_DIR": str(project.parent / "again")}
    settings = ("", "glibc.malloc.tcache_count=0", "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0")
    return {
        line for each in settings for line in run_alone(project, count, [number] * 4, GLIBC_TUNABLES=each, **variables)
    }


def keep_entry(cache: Path, digest: str, to: Path) -> None:
    """Copy the entry of Triton's cache that has this binary. One that Triton has written has each stage's IR too."""
    binaries = (path for suffix in ("cubin", "hsaco") for path in cache.glob(f"*/*.{suffix}"))
    found = next(path for path in binaries if hashlib.sha256(path.read_bytes()).hexdigest() == digest)
    shutil.copytree(found.parent, to, dirs_exist_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=100, help="configurations: up to 100")
    parser.add_argument("--jobs", type=int, default=2, help="the farm's workers")
    parser.add_argument("--keep", type=Path, default=Path("out/triton_kernels"), help="for binaries that differ")
    parser.add_argument("--alone", nargs="+", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.size not in range(1, 101):
        parser.error("--size is a number from 1 to 100")
    if given.alone:
        compile_alone(Path(given.alone[0]), given.size, list(map(int, given.alone[1:])))
        return
    shards = given.size * len(TARGETS)
    with tempfile.TemporaryDirectory() as scratch:
        project, home = Path(scratch, "project"), Path(scratch, "home")
        shutil.copytree(EXAMPLE, project)
        (project / "farm.toml").write_text(manifest(configurations(given.size)))
        # This only silences a notice, since it is the default.
        os.environ.update(TRITON_DEFAULT_FP_FUSION="1", TRITON_CACHE_DIR=f"{scratch}/theirs")
        started = time.perf_counter()
        expected = run_alone(project, given.size, range(shards))
        theirs = time.perf_counter() - started

        os.environ["TRITON_CACHE_DIR"] = f"{scratch}/ours"
        arguments = (home, project, "-j", given.jobs, "-o", Path(scratch, "out"))
        ours, cold = timed_build(*arguments)
        again, unchanged = sorted((timed_build(*arguments) for _ in range(3)), key=lambda each: each[0])[1]
        filled = len(list(Path(scratch, "ours").glob("*/__grp__*")))
        assert cold["compiled"] == filled == unchanged["hits"] == shards
        equal = varying = 0
        for number, (result, wanted) in enumerate(zip(cold["results"], expected, strict=True)):
            (digest,), target = result["artifacts"].values(), result["target"]
            if (built := f"{target} {digest}") == wanted:
                equal += 1
                continue
            folder = given.keep / result["kernel"] / target
            keep_entry(Path(scratch, "theirs"), wanted.split()[1], folder / "triton")
            keep_entry(Path(scratch, "ours"), digest, folder / "farm")
            results = {wanted, *other_results(project, given.size, number)}
            varying += built in results
            print(f"{result['kernel']} for {target} differs, and both are in {folder}")
            print(f"  Triton's results: {len(results)}. The farm's is {'one' if built in results else 'none'} of them")
    print(f"{given.size} configurations x {len(TARGETS)} GPUs, {given.jobs} workers")
    print(f"Triton alone {theirs:.1f} s; farm build {ours:.1f} s")
    counts = f"{equal} of {shards} binaries" + f", and {varying} more that Triton compiles in several ways" * bool(
        varying
    )
    verdicts = [
        verdict("equal to triton.compile's", counts, equal + varying == shards),
        verdict("cold build", f"{theirs / ours:.2f} times as fast", theirs / ours >= NEEDED_RATIO),
        verdict("unchanged", f"{again:.2f} s, {again / ours:.1%} of the cold build", again / ours < MOST_UNCHANGED),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
