"""A cold build of 100 dynamic-shape StableHLO kernels for four GPUs, beside iree-compile on the same cores."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measuring import CORES, TARGETS, timed_build, verdict
from workers.spec.toolchain import tool_path

FLOATS, INTEGERS = ("f16", "f32", "f64"), ("i8", "i32", "i64")
OPS = [
    (1, FLOATS, "abs negate ceil floor round_nearest_even sqrt rsqrt exponential exponential_minus_one"),
    (1, FLOATS, "log log_plus_one logistic tanh sine cosine cbrt"),
    (2, FLOATS, "add subtract multiply divide maximum minimum power"),
    (2, INTEGERS, "add subtract multiply divide maximum and or xor shift_left"),
    (1, ("i32", "i64"), "abs not"),
]
IREE_COMPILE = tool_path("lld").with_name("iree-compile")
# iree-compile 3.12 does not know sm_90.
IREE_STAND_INS = {"sm_90": "sm_89"}
NEEDED_RATIO = 7


def write_kernels(folder: Path) -> list[Path]:
    paths = []
    for arity, elements, names in OPS:
        for name in names.split():
            for element in elements:
                type_, values = f"tensor<?x{element}>", [f"%x{number}" for number in range(arity)]
                paths.append(folder / f"{name}_{element}.mlir")
                paths[-1].write_text(
                    f"func.func @main({', '.join(f'{value}: {type_}' for value in values)}) -> {type_} {{\n"
                    f"  %y = stablehlo.{name} {', '.join(values)} : {type_}\n  return %y : {type_}\n}}\n"
                )
    (folder / "farm.toml").write_text(f'targets = {TARGETS}\n[[kernel]]\nsource = "*.mlir"\n')
    return paths


def iree_command(source: Path, target: str) -> list[str]:
    """The command line for iree-compile's native program, which skips its Python wrapper's start-up."""
    device, flag = ("cuda", "--iree-cuda-target") if target.startswith("sm_") else ("hip", "--iree-rocm-target")
    return [
        *(str(IREE_COMPILE), str(source), "-o", f"{source}.{target}.vmfb"),
        f"--iree-hal-target-device={device}",
        f"{flag}={IREE_STAND_INS.get(target, target)}",
        # By default it would turn f64 into f32, which is other work.
        "--iree-input-demote-f64-to-f32=false",
    ]


def run_iree(sources: list[Path]) -> tuple[float, list[Path]]:
    """Compile the sources with iree-compile. Return the seconds that it took, and the sources that failed."""

    def compile_one(source: Path, target: str) -> bool:
        return subprocess.run(iree_command(source, target), capture_output=True).returncode == 0

    started = time.perf_counter()
    with ThreadPoolExecutor(CORES) as pool:
        outcomes = {source: [pool.submit(compile_one, source, target) for target in TARGETS] for source in sources}
    failed = [source for source, futures in outcomes.items() if not all(future.result() for future in futures)]
    return time.perf_counter() - started, failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="builds by the farm, each in an empty cache")
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        sources = write_kernels(folder)
        theirs, failed = run_iree(sources)
        if failed:
            sys.exit(f"iree-compile failed on {', '.join(source.stem for source in failed)}: no fair comparison")
        times = []
        for number in range(rounds):
            seconds, outcome = timed_build(folder / f"home{number}", folder, "-o", folder / f"out{number}")
            assert outcome["compiled"] == len(sources) * len(TARGETS)
            times.append(seconds)
    ours = statistics.median(times)
    print(f"{len(sources)} kernels x {len(TARGETS)} targets on {CORES} cores")
    print(f"iree-compile {theirs:.1f} s; farm build {ours:.2f} s (of {', '.join(f'{each:.2f}' for each in times)})")
    sys.exit(not verdict("cold build", f"{theirs / ours:.1f} times as fast", theirs / ours >= NEEDED_RATIO))


if __name__ == "__main__":
    main()
