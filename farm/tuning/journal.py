"""Keeps what tuning has learnt of one shard in FARM_HOME, so that a later run goes on where this one stopped.

A journal holds timings, so it serves only the same program, toolchain, inputs and machine. No build ever reads one.
"""

import os
import socket
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from cache.keys import digest_of, key_of
from farm.files.memo_folder import MemoFolder
from farm.project.tuning_file import Winner
from farm.runtime.artifact_folder import digest_of_file
from farm.tuning.inputs import Inputs
from workers.spec.tuning import Config

# These choose the device and the number of threads.
_VARIABLES = ("FARM_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class Dropped(BaseModel):
    name: str
    config: Config
    reason: str


class Report(BaseModel):
    """How one shard fared. `--json` prints these."""

    kernel: str
    target: str
    # With `default`, nothing was faster. A shard is `skipped` if it cannot be tuned here or the time had run out.
    state: Literal["tuned", "default", "skipped", "failed"]
    reason: str = ""
    # This is the time of a call with the defaults, and how many times as fast the winners make it.
    seconds: float | None = None
    speedup: float = 1
    winners: dict[str, Winner] = {}
    tried: int = 0
    dropped: list[Dropped] = []
    # If this is false, another run has more to try.
    is_complete: bool = True
    notes: list[str] = []


class Journal(BaseModel):
    # This is `Search.speedups` of each kernel.
    speedups: dict[str, dict[str, float]] = {}
    dropped: list[Dropped] = []
    # This is set once the search has finished.
    report: Report | None = None


class JournalFile:
    def __init__(self, home: Path, default_key: str, inputs: Inputs) -> None:
        self._files = MemoFolder(home, "tuning")
        machine = [socket.gethostname(), len(os.sched_getaffinity(0)), *map(os.environ.get, _VARIABLES)]
        given = [inputs.model_dump(), *map(_file_digest, inputs.files)]
        self._key = key_of({"default": default_key, "on": digest_of(repr([machine, given]).encode())})

    def read(self) -> Journal:
        try:
            return Journal.model_validate_json(self._files.recall(self._key) or "{}")
        except ValidationError:
            return Journal()

    def write(self, journal: Journal) -> None:
        self._files.remember(self._key, journal.model_dump_json().encode())


def _file_digest(word: str) -> str:
    """`word` is FILE or NAME=FILE."""
    with Path(word if Path(word).exists() else word.partition("=")[2]).open("rb") as file:
        return digest_of_file(file)
