"""Instantiations of examples/cuda's matmul for three architectures, beside `nvcc -cubin` under `make`.

Both make one cubin for each instantiation and architecture. The farm then builds again unchanged, and after an edit of
a header that half of the variants read. nvcc must be on the PATH.
"""

import argparse
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import timed_build, verdict

EXAMPLE = Path(__file__).parent.parent / "examples" / "cuda"
ARCHITECTURES = ["sm_80", "sm_86", "sm_90"]
TYPES, TILES, EPILOGUES = ("float", "__half", "__nv_bfloat16", "double"), (1, 2, 4, 6, 8), (0, 1)
NEEDED_RATIO = 2


def instantiations(count: int) -> list[str]:
    """Return this many, spread evenly over all the types and tiles."""
    listed = [f"matmul<{each}, {rows}, {columns}>" for each, rows, columns in itertools.product(TYPES, TILES, TILES)]
    return [listed[(2 * number + 1) * len(listed) // (2 * count)] for number in range(count)]


def write_project(folder: Path, names: list[str]) -> None:
    shutil.copytree(EXAMPLE, folder)
    (folder / "farm.toml").write_text(
        f'targets = {ARCHITECTURES}\n[[kernel]]\nsource = "matmul.cu"\ninclude_dirs = ["include"]\n'
        f"defines.RELU = {list(EPILOGUES)}\ninstantiations = {json.dumps(names)}\n"
    )
    rules = {}
    for number, name in enumerate(names):
        element = name.partition("<")[2].partition(",")[0]
        parameters = f"const {element}*, const {element}*, {element}*, int, int, int"
        (folder / f"k{number}.cu").write_text(f'#include "matmul.cu"\ntemplate __global__ void {name}({parameters});\n')
        for relu, architecture in itertools.product(EPILOGUES, ARCHITECTURES):
            flags = f"-cubin -arch={architecture} -Iinclude -DRELU={relu}"
            rules[f"k{number}-{relu}-{architecture}.cubin"] = f"k{number}.cu\n\tnvcc {flags} $< -o $@"
    (folder / "Makefile").write_text("\n".join([f"all: {' '.join(rules)}", *map(": ".join, rules.items()), ""]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=200, help="variants: an even number up to 200")
    parser.add_argument("--jobs", type=int, default=2, help="processes, for make and for the farm")
    given = parser.parse_args()
    if given.size not in range(2, 201, 2):
        parser.error("--size is an even number from 2 to 200")
    if not shutil.which("nvcc"):
        print("Skipped: nvcc is not on the PATH, so there is nothing to compare with.")
        return
    shards = given.size * len(ARCHITECTURES)
    with tempfile.TemporaryDirectory() as scratch:
        project, home = Path(scratch, "project"), Path(scratch, "home")
        write_project(project, instantiations(given.size // len(EPILOGUES)))
        started = time.perf_counter()
        subprocess.run(["make", "--silent", f"-j{given.jobs}", "-C", project], check=True)
        theirs = time.perf_counter() - started
        assert len(list(project.glob("*.cubin"))) == shards

        def build() -> tuple[float, int]:
            seconds, outcome = timed_build(home, project, "-j", given.jobs, "-o", Path(scratch, "out"))
            assert outcome["hits"] + outcome["compiled"] == shards
            return seconds, outcome["compiled"]

        (ours, cold), (again, unchanged) = build(), build()
        header = project / "include" / "epilogues" / "relu.cuh"
        header.write_text(header.read_text().replace("0.0f", "0.01f * sum"))
        after_edit, edited = build()
    assert cold == shards
    release = subprocess.run(["nvcc", "--version"], capture_output=True, text=True).stdout.partition("release ")[2]
    print(f"{given.size} variants x {len(ARCHITECTURES)} architectures, {given.jobs} processes")
    print(f"nvcc {release.partition(',')[0]} under make {theirs:.1f} s; farm build {ours:.1f} s")
    verdicts = [
        verdict("cold build", f"{theirs / ours:.1f} times as fast", theirs / ours >= NEEDED_RATIO),
        verdict("unchanged", f"{unchanged} shards compiled, in {again:.2f} s", not unchanged),
        verdict("one header edited", f"{edited} of {shards} compiled, in {after_edit:.1f} s", edited == shards // 2),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
