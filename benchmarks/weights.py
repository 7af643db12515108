"""A model with 2 GB of weights, built for four GPUs locally and through a server on S3: memory, storage and time."""

import contextlib
import json
import struct
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks.measuring import TARGETS, server, timed_build, verdict
from tests.support import function, write_project
from tests.support.services import Minio
from workers.sandbox.descendants import status_field

WIDTH = 8192
# One tensor, as an embedding table would be, is as large as the other four together.
COLUMNS = (WIDTH, WIDTH, WIDTH, WIDTH, 4 * WIDTH)
WEIGHT_BYTES = 4 * WIDTH * sum(COLUMNS)
MAX_PROCESS_BYTES = 1.5e9


def source() -> str:
    lines, value = [], "%x0"
    for number, columns in enumerate(COLUMNS):
        matrix, row = f"tensor<{WIDTH}x{columns}xf32>", f"tensor<1x{columns}xf32>"
        lines.append(f"%w{number} = stablehlo.constant dense_resource<layer.{number}> : {matrix}")
        lines.append(f"%p{number} = stablehlo.dot {value}, %w{number} : (tensor<1x{WIDTH}xf32>, {matrix}) -> {row}")
        value = "%y0" if number == len(COLUMNS) - 1 else f"%h{number}"
        lines.append(f"{value} = stablehlo.{'tanh' if number % 2 else 'abs'} %p{number} : {row}")
    return function([f"tensor<1x{WIDTH}xf32>"], [f"tensor<1x{COLUMNS[-1]}xf32>"], *lines)


def write_weights(path: Path, seed: int) -> None:
    """Write a safetensors file a row at a time. The seed decides only the first tensor."""
    header, end = {}, 0
    for number, columns in enumerate(COLUMNS):
        offsets = [end, end := end + 4 * WIDTH * columns]
        header[f"layer.{number}"] = {"dtype": "F32", "shape": [WIDTH, columns], "data_offsets": offsets}
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text := json.dumps(header).encode())) + text)
        for number, columns in enumerate(COLUMNS):
            row = np.random.default_rng([number, 0 if number else seed]).random(columns, np.float32)
            file.writelines(row.data for _ in range(WIDTH))


@contextlib.contextmanager
def watching_memory() -> Iterator[dict[str, int]]:
    """Yield a map that gets the peak resident bytes of each process that this one starts, by its program and its id."""
    peaks: dict[str, int] = {}
    is_done = threading.Event()

    def watch() -> None:
        while not is_done.wait(0.1):
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    name = f"{child.name()} {child.pid}"
                    peaks[name] = max(peaks.get(name, 0), status_field(child.pid, "VmHWM") * 1024)

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield peaks
    finally:
        is_done.set()
        watcher.join()


def bytes_under(folder: Path) -> int:
    """Count the bytes in a folder, and a file with several hard links only once."""
    return sum({each.stat().st_ino: each.stat().st_size for each in folder.rglob("*") if each.is_file()}.values())


def within_bounds(label: str, seconds: float, peaks: dict[str, int], stored: int, written: int) -> bool:
    name, peak = max(peaks.items(), key=lambda item: item[1])
    figure = (
        f"{seconds:.1f} s, at most {peak / 1e6:.0f} MB in a process ({name}), {stored / WEIGHT_BYTES:.4f} times the "
        f"weights in the store, and {written / WEIGHT_BYTES:.4f} in the build folder"
    )
    return verdict(label, figure, peak <= MAX_PROCESS_BYTES and max(stored, written) <= 1.05 * WEIGHT_BYTES)


def locally(project: Path) -> list[bool]:
    with tempfile.TemporaryDirectory() as scratch:
        home, out = Path(scratch, "home"), Path(scratch, "out")
        with watching_memory() as peaks:
            seconds, _ = timed_build(home, project, "-o", out)
        verdicts = [within_bounds("locally", seconds, peaks, stored := bytes_under(home), bytes_under(out))]
        write_weights(project / "model.safetensors", seed=1)
        seconds, outcome = timed_build(home, project)
        added = bytes_under(home) - stored
        figure = f"{outcome['compiled']} shards compiled, in {seconds:.1f} s, and {added / 1e6:.0f} MB more stored"
        return [*verdicts, verdict("new values for a tensor of 268 MB", figure, outcome["hits"] == len(TARGETS))]


def through_a_server(project: Path) -> bool:
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Minio()) as minio:
        store, out = minio.new_store(), Path(scratch, "out")
        with (
            server(Path(scratch, "served"), FARM_STORE=store, **minio.environment) as (url, _),
            watching_memory() as peaks,
        ):
            seconds, _ = timed_build(Path(scratch, "home"), project, "--server", url, "-o", out)
        pages = minio.client.get_paginator("list_objects_v2").paginate(Bucket=store.split("/")[2])
        stored = sum(each["Size"] for page in pages for each in page["Contents"])
        return within_bounds("through a server on S3", seconds, peaks, stored, bytes_under(out))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_project(project := Path(scratch), {"model": source()}, TARGETS)
        write_weights(project / "model.safetensors", seed=0)
        verdicts = [*locally(project), through_a_server(project)]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
