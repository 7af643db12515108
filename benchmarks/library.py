"""TensorFlow's kernel library: cold and warm, on the local pool and through REST and Ray."""

import contextlib
import sqlite3
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measuring import BIN, CORES, environment, server, timed_build, verdict

EXAMPLE = Path(__file__).parent.parent / "examples" / "tensorflow"
HEAVY = ("jaxlib", "llvmlite", "mlir", "ray")
WARM_ROUNDS = 5


def warm_seconds(home: Path, *arguments: object) -> float:
    rounds = [timed_build(home, EXAMPLE, *arguments) for _ in range(WARM_ROUNDS)]
    assert all(outcome["hits"] == outcome["shards"] for _, outcome in rounds)
    return statistics.median(seconds for seconds, _ in rounds)


def heavy_imports(home: Path) -> set[str]:
    """The heavy modules that a warm build imports."""
    traced = {**environment(home), "PYTHONPROFILEIMPORTTIME": "1"}
    log = subprocess.run([BIN / "farm", "build", EXAMPLE], env=traced, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in log.stderr.splitlines()} & set(HEAVY)


def peak_memory(home: Path) -> int:
    with contextlib.closing(sqlite3.connect(home / "index.sqlite")) as index:
        return int(index.execute("SELECT max(peak_memory) FROM entry_details").fetchone()[0])


def digests(outcome: dict[str, Any]) -> dict[tuple[str, str], Any]:
    return {(each["kernel"], each["target"]): each["artifacts"] for each in outcome["results"]}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        local, served, unused = (Path(scratch, name) for name in ("local", "served", "unused"))
        cold, built = timed_build(local, EXAMPLE)
        warm, imported = warm_seconds(local), heavy_imports(local)
        warm_with_files = warm_seconds(local, "-o", Path(scratch, "out"))
        with server(served) as (url, _):
            through_ray, fetched = timed_build(unused, EXAMPLE, "--server", url)
            warm_through_rest = warm_seconds(unused, "--server", url)
        memory = max(peak_memory(local), peak_memory(served))

    assert built["compiled"] == fetched["compiled"] == built["shards"]
    print(f"{built['shards']} shards on {CORES} cores")
    print(f"local pool:   cold {cold:.1f} s, warm {warm:.2f} s, warm with -o {warm_with_files:.2f} s")
    print(f"REST and Ray: cold {through_ray:.1f} s, warm {warm_through_rest:.2f} s")
    verdicts = [
        verdict("warm rebuild", f"{warm / cold:.1%} of cold", warm / cold <= 0.015),
        verdict("warm imports", ", ".join(imported) or "no MLIR, LLVM or Ray", not imported),
        verdict("REST and Ray", f"{cold / through_ray:.0%} of the local pool's throughput", cold / through_ray >= 0.85),
        verdict("compile process", f"{memory / 1e6:.0f} MB at its peak", memory < 1e9),
        verdict("two empty caches", "digests compared", digests(built) == digests(fetched)),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
