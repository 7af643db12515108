"""`farm tune` on the whole programs of `program_set.py`: what it gains, and what a second machine must compile.

The tuner sees only the sources. The gains are then measured again here, on the programs' own inputs.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import farm
from benchmarks.measuring import BIN, environment, timed_build, verdict
from benchmarks.program_set import PROGRAMS, Arrays, jax
from benchmarks.programs import check

# A program's two builds take turns for this long. Below this speedup, it has lost beyond the noise of that.
MEASURE_SECONDS, LEAST_SPEEDUP = 1.5, 0.99


def command(home: Path, *arguments: object) -> str:
    words = [BIN / "farm", *map(str, arguments)]
    return subprocess.run(words, env=environment(home), stdout=subprocess.PIPE, text=True, check=True).stdout


def write_project(folder: Path, names: list[str]) -> dict[str, list[Any]]:
    """Write a manifest of these programs, and return each one's flat arguments."""
    folder.mkdir()
    (folder / "farm.toml").write_text('targets = ["host"]\n\n[[kernel]]\nsource = "*.mlir"\n')
    arguments = {}
    for name in names:
        function, arrays = PROGRAMS[name](Arrays())
        (folder / f"{name}.mlir").write_text(jax.jit(function, keep_unused=True).lower(*arrays).as_text())
        arguments[name] = jax.tree.leaves(arrays)
    return arguments


def measure(default: farm.Program, tuned: farm.Program, arrays: list[Any]) -> tuple[float, float]:
    """Return the default's seconds, and the median of the speedups in turns of one call each."""

    def seconds(program: farm.Program) -> float:
        program.call_flat(*arrays)
        started = time.perf_counter()
        program.call_flat(*arrays)
        return time.perf_counter() - started

    check(tuned.call_flat(*arrays), default.call_flat(*arrays))
    if tuned.device_binary == default.device_binary:
        return statistics.median(seconds(default) for _ in range(5)), 1
    turns, end = [], time.perf_counter() + MEASURE_SECONDS
    while len(turns) < 16 or time.perf_counter() < end:
        turns += [(seconds(default), seconds(tuned)), (seconds(tuned), seconds(default))[::-1]]
    return statistics.median(each for each, _ in turns), statistics.median(before / after for before, after in turns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", metavar="PROGRAM", help=f"any of {', '.join(PROGRAMS)}")
    parser.add_argument("--budget", type=float, default=12, help="seconds of tuning for each program, on average")
    parser.add_argument("--show", action="store_true", help="print the tuning file")
    asked = parser.parse_args()
    names = sorted(asked.programs or PROGRAMS)
    with tempfile.TemporaryDirectory() as scratch:
        project, home, other_home, default, tuned, archive = (
            Path(scratch, name) for name in ("project", "home", "other", "default", "tuned", "cache.zip")
        )
        arguments = write_project(project, names)
        timed_build(home, project, "-o", default)
        tuning = json.loads(command(home, "tune", project, "--budget", asked.budget * len(names), "--json"))
        if asked.show and tuning["is_changed"]:
            print(Path(tuning["file"]).read_text())
        timed_build(home, project, "--write-lock")
        command(home, "cache", "export", archive, "--manifest", project)
        command(other_home, "cache", "import", archive)
        second = timed_build(other_home, project, "--locked", "-o", tuned)[1]

        print(f"{'':22}{'default, ms':>12}{'speedup':>9}{'reported':>10}{'winners':>9}{'tried':>7}{'dropped':>9}")
        speedups = []
        for report in tuning["results"]:
            name = report["kernel"]
            seconds, speedup = measure(farm.load(default / name), farm.load(tuned / name), arguments[name])
            speedups.append(speedup)
            counts = f"{len(report['winners']):9}{report['tried']:7}{len(report['dropped']):9}"
            unfinished = "" if report["is_complete"] else "  (out of time)"
            print(
                f"{name:22}{seconds * 1e3:12.2f}{speedup:9.2f}{report['speedup']:10.2f}{counts}{unfinished}", flush=True
            )
    print(f"Tuning took {tuning['seconds']:.0f} s. The geometric mean is {statistics.geometric_mean(speedups):.2f}.")
    verdicts = [
        verdict("the largest gain", f"{max(speedups):.2f} times as fast", max(speedups) >= 1.1),
        verdict("the least gain", f"{min(speedups):.2f} times as fast", min(speedups) >= LEAST_SPEEDUP),
        verdict("a second machine", f"{second['compiled']} of {second['shards']} compiled", not second["compiled"]),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
