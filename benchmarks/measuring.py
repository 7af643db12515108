"""Helpers that the benchmarks share, such as timing a build and starting a server."""

import compileall
import contextlib
import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

TARGETS = ["sm_80", "sm_90", "gfx90a", "gfx942"]
CORES = len(os.sched_getaffinity(0))
BIN = Path(sys.executable).parent


def environment(home: Path) -> dict[str, str]:
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith("FARM_")},
        "FARM_HOME": str(home),
    }


@functools.cache
def _compile_source() -> None:
    """Write the product's bytecode, as pip does at installation, even under PYTHONDONTWRITEBYTECODE."""
    for package in ("api", "cache", "farm", "workers"):
        compileall.compile_dir(Path(__file__).parent.parent / package, quiet=1)


def timed_build(home: Path, *arguments: object) -> tuple[float, dict[str, Any]]:
    """The wall time of a whole `farm build` command, start-up included, and its outcome."""
    _compile_source()
    command = [str(BIN / "farm"), "build", *map(str, arguments), "--json"]
    started = time.perf_counter()
    done = subprocess.run(command, env=environment(home), stdout=subprocess.PIPE, check=True)
    return time.perf_counter() - started, json.loads(done.stdout)


@contextlib.contextmanager
def server(
    home: Path, command: Sequence[str] = (str(BIN / "farm"), "serve"), **settings: str
) -> Iterator[tuple[str, int]]:
    """Run a server for the length of the block, and yield its URL and its process id."""
    variables = {**environment(home), "FARM_PORT": "0", "FARM_LOG_LEVEL": "warning", **settings}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield next(word for word in process.stdout.readline().split() if word.startswith("http")), process.pid
        finally:
            process.terminate()


def verdict(label: str, figure: str, holds: bool) -> bool:
    print(f"{'ok  ' if holds else 'MISS'} {label}: {figure}", flush=True)
    return holds
