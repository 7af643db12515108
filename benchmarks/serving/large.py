"""One blob of 1 GiB, up and down with curl, and the memory that the server takes for it."""

import hashlib
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks.measuring import verdict
from benchmarks.serving.loads import ROUNDS, Target
from benchmarks.serving.sites import Sites
from benchmarks.serving.small import targets_of
from workers.sandbox.descendants import status_field

_MIB, _MAX_MEMORY = 2**20, 200e6


class LargeFile:
    def __init__(self, path: Path) -> None:
        self.path, self._hasher, piece = path, hashlib.sha256(), os.urandom(_MIB)
        with path.open("wb") as file:
            for _ in range(1023):
                file.write(piece)
                self._hasher.update(piece)

    def warm_memory(self) -> None:
        """Use and free more page cache than an upload needs, since a virtual machine is slow to hand out idle pages."""
        with tempfile.TemporaryFile(dir=self.path.parent) as file:
            for _ in range(1200):
                file.write(bytes(_MIB))

    def renew(self) -> str:
        """Give the file a new last MiB, so that no server has it yet, and return its digest."""
        (hasher := self._hasher.copy()).update(piece := os.urandom(_MIB))
        with self.path.open("r+b") as file:
            file.seek(1023 * _MIB)
            file.write(piece)
        return hasher.hexdigest()


def beside_nginx(sites: Sites, file: LargeFile, home: Path) -> list[bool]:
    targets, before = targets_of(sites, nginx_folder="uploaded"), status_field(sites.farm_process, "VmRSS")

    def one_round(name: str) -> tuple[float, float]:
        times = _up_and_down(targets[name], file, digest := file.renew())
        (home / ("uploaded" if name == "nginx" else "blobs") / digest[:2] / digest).unlink()
        return times

    rounds = [{name: one_round(name) for name in targets} for _ in range(ROUNDS)]
    times = {name: [*map(statistics.median, zip(*(each[name] for each in rounds), strict=True))] for name in targets}
    print("1 GiB: " + "; ".join(f"{name} up in {up:.2f} s, down in {down:.2f} s" for name, (up, down) in times.items()))
    verdicts = []
    for name in ("/v1/blobs", "/bazel/cas"):
        for way, peer, own in zip(("up", "down"), times["nginx"], times[name], strict=True):
            figure = f"{peer / own:.2f} of nginx's rate (bound: 0.7)"
            verdicts.append(verdict(f"1 GiB {way}, {name}", figure, peer / own >= 0.7))
    return [*verdicts, _memory("1 GiB with a folder", sites, before)]


def on_s3(sites: Sites, file: LargeFile) -> bool:
    before = status_field(sites.farm_process, "VmRSS")
    up, down = _up_and_down(targets_of(sites)["/bazel/cas"], file, file.renew())
    return _memory(f"1 GiB with S3, up in {up:.1f} s and down in {down:.1f} s", sites, before)


def _memory(label: str, sites: Sites, before: int) -> bool:
    peak = status_field(sites.farm_process, "VmHWM") * 1024
    figure = f"the server's memory peaks at {peak / 1e6:.0f} MB, from {before * 1024 / 1e6:.0f} MB (bound: 200)"
    return verdict(label, figure, peak < _MAX_MEMORY)


def _up_and_down(target: Target, file: LargeFile, digest: str) -> tuple[float, float]:
    """Return the seconds of an upload and of the first download. A second download checks the bytes."""
    curl = ["curl", "-fsS", "--noproxy", "*", "-H", f"Authorization: Bearer {target.token}"]
    curl.append(target.url + target.path_of(digest))

    def timed(*options: object) -> float:
        return float(subprocess.check_output([*curl, "-o", os.devnull, "-w", "%{time_total}", *map(str, options)]))

    os.sync()
    file.warm_memory()
    up = timed("-T", file.path)
    os.sync()
    down = timed()
    with subprocess.Popen(curl, stdout=subprocess.PIPE) as download:
        assert hashlib.file_digest(download.stdout, "sha256").hexdigest() == digest
    return up, down
