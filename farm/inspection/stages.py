"""Gets the IR after each stage for the dashboard.

The cache does not keep it, so it is made by compiling again on request. That uses this server's tools, which may not be
the ones that built the entry.
"""

import contextlib
import threading
from dataclasses import dataclass

from cachetools import LRUCache

from cache.entries import Cache
from cache.errors import MissingBlob
from workers.pools.local import LocalPool
from workers.spec.links import files_of
from workers.spec.messages import CompileRequest, Failure, SourceRequest
from workers.spec.options import Options

_KEPT_CHARACTERS = 64 * 2**20


@dataclass(frozen=True)
class Dump:
    file_name: str
    text: str


@dataclass(frozen=True)
class Stages:
    # These are keyed by stage and in order, as far as the compiler got.
    dumps: dict[str, Dump]
    failure: Failure | None

    @property
    def size(self) -> int:
        """The characters that this holds, plus a little so that an empty one is not free to cache."""
        return sum(len(dump.text) for dump in self.dumps.values()) + 4096


class StageDumpCache:
    """Compiles shards for their dumps, and keeps the most recently used in memory."""

    def __init__(self, pool: LocalPool, cache: Cache) -> None:
        self._cache = cache
        self._pool = pool
        self._kept: LRUCache[tuple[str, str, Options], Stages] = LRUCache(_KEPT_CHARACTERS, lambda each: each.size)
        self._changing = threading.Lock()

    def recall(self, digest: str, target: str, options: Options) -> Stages | None:
        """Return the dumps of a source, given by its digest, if they are in memory."""
        with self._changing:
            return self._kept.get((digest, target, options))

    def make(self, digest: str, target: str, options: Options, source: bytes) -> Stages:
        """Return the dumps of a source, compiling it unless they are in memory."""
        if known := self.recall(digest, target, options):
            return known
        wanted = CompileRequest.of(target, options)
        files = {}
        for each in files_of(options):
            # The compile process reports a file that has been evicted.
            with contextlib.suppress(MissingBlob):
                files[each] = self._cache.read(each)
        request = SourceRequest(source=source, compiles=(wanted,), files=files, dump_stages=True)
        (outcome,) = self._pool.run(request).outcomes
        # A dump's file is named like `03-linalg.mlir`, and the stage's name is the middle part.
        dumps = {name.partition("-")[2].partition(".")[0]: Dump(name, text) for name, text in outcome.dumps.items()}
        stages = Stages(dumps, outcome.failure)
        if stages.size <= _KEPT_CHARACTERS and files.keys() == files_of(options):
            with self._changing:
                self._kept[digest, target, options] = stages
        return stages
