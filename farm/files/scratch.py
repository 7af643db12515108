"""A temporary folder in TMPDIR, or in /var/tmp or /dev/shm if the usual disk is short of room or read-only."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
import weakref
from pathlib import Path

from cache.errors import CacheError

_PREFIX = "kernel-farm-scratch-"
_AMPLE_BYTES = 2**30
# A folder that is younger than this may not have been locked yet.
_ABANDONED_SECONDS = 60


class Scratch:
    """A new folder at `path`. It is removed by `close`, at exit, or after a kill by a later `Scratch` beside it."""

    def __init__(self) -> None:
        places = [Path(each) for each in (os.environ.get("TMPDIR") or "/tmp", "/var/tmp", "/dev/shm")]
        # The first place with ample room is best, and failing that, the one with the most.
        for place in sorted(places, key=lambda place: -min(_free_bytes(place), _AMPLE_BYTES)):
            with contextlib.suppress(OSError):
                _remove_abandoned(place)
                self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=place)).absolute()
                break
        else:
            raise CacheError(f"none of {', '.join(map(str, places))} can be written: set TMPDIR")
        # The lock tells `_remove_abandoned` in other processes that the folder's owner is alive.
        lock = os.open(self.path, os.O_RDONLY)
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        self._remove = weakref.finalize(self, _remove, os.getpid(), self.path, lock)

    def close(self) -> None:
        self._remove()


def _free_bytes(place: Path) -> int:
    with contextlib.suppress(OSError):
        return shutil.disk_usage(place).free
    return 0


def _remove(pid: int, path: Path, lock: int) -> None:
    # A forked child must leave its parent's folder alone.
    if pid == os.getpid():
        shutil.rmtree(path, ignore_errors=True)
    os.close(lock)


def _remove_abandoned(place: Path) -> None:
    for path in place.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            opened.callback(os.close, lock := os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
            status = os.fstat(lock)
            if status.st_uid == os.geteuid() and status.st_mtime < time.time() - _ABANDONED_SECONDS:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)
