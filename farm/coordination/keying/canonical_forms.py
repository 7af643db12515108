"""Finds the digest of a source's canonical IR, which is the same for sources that differ only in spelling.

The index remembers it for each source's exact bytes. A new source is parsed in a compile process.
"""

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from cache.entries import Cache
from cache.errors import CacheError, MissingBlob, Outage
from cache.index.memos import CANONICAL_FORMS, DIAGNOSTICS
from cache.keys import digest_of
from cache.stores.store import blob_name
from farm.coordination.keying.parts import canonical_form_key
from farm.coordination.queueing.queue import GIVE_UP_AFTER
from workers.pools.local import LocalPool
from workers.spec.messages import CANONICAL_FORM, Failure, SourceRequest, lost_source
from workers.spec.weights import Weight, weight_artifacts, weights_part

# With a remote store, this many extra threads fetch sources while the parser is busy.
_READERS = 8


@dataclass(frozen=True)
class Canonical:
    """What a source means: the digest of its canonical IR, and the weights that go with that."""

    ir: str
    weights: tuple[Weight, ...] = ()

    @functools.cached_property
    def weights_part(self) -> dict[str, str]:
        return weights_part(weight_artifacts(self.weights))

    @functools.cached_property
    def weights_as_json(self) -> list[dict[str, Any]]:
        return [vars(weight) for weight in self.weights]


# A source that has no canonical form has a failure that says why.
CanonicalForm = Canonical | Failure


class CanonicalForms:
    """Recalls or parses canonical forms. Any thread may call it."""

    def __init__(self, cache: Cache, parser: LocalPool) -> None:
        self._cache = cache
        self._parser = parser
        self._readers = ThreadPoolExecutor(parser.size + _READERS * cache.store.is_remote, "kernel-farm-forms")
        # These are the parses that outlasted a call of `find`, by their sources' digests.
        self._parsing: dict[str, Future[CanonicalForm]] = {}
        self._changing = threading.Lock()

    def find(
        self, sources: Collection[str], seconds: float | None = None, given: Mapping[str, bytes] | None = None
    ) -> tuple[dict[str, CanonicalForm], BaseException | None]:
        """Return the forms of sources, given by digest, and the first error, if any, that left one out.

        A source that is not parsed within `seconds` is left out, and goes on being parsed for a later call. Its bytes
        are read from the store unless they are among those `given`. The error is an outage of the store or a fault of
        the parser's pool. A source that is lost or does not parse is no error: its form is a `Failure`.
        """
        forms = self.recall(sources)
        unknown = [source for source in sources if source not in forms]
        given = dict(given or {})
        given |= self._read_packed([each for each in unknown if each not in given and each not in self._parsing])
        with self._changing:
            for source in unknown:
                if source not in self._parsing:
                    self._parsing[source] = self._readers.submit(self._parse, source, given)
            futures = {source: self._parsing.pop(source) for source in unknown}
        done, _ = concurrent.futures.wait(futures.values(), seconds)
        with self._changing:
            self._parsing |= {source: future for source, future in futures.items() if future not in done}
        parsed = {
            source: future.result() for source, future in futures.items() if future in done and not future.exception()
        }
        if parsed:
            self._remember({canonical_form_key(source): form for source, form in parsed.items()})
        first_error = next(filter(None, (future.exception() for future in done)), None)
        return forms | parsed, first_error

    def text(self, source: bytes) -> str | None:
        """Return the canonical IR itself, or None if the source does not parse."""
        # A request with no compiles only parses.
        (outcome,) = self._parser.run(SourceRequest(source=source, dump_stages=True)).outcomes
        return outcome.dumps.get(CANONICAL_FORM)

    def abandon(self) -> None:
        """Cancel the parses that earlier calls left unfinished, since nobody wants them any more."""
        with self._changing:
            for future in self._parsing.values():
                future.cancel()
            self._parsing.clear()

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)

    def recall(self, sources: Collection[str]) -> dict[str, CanonicalForm]:
        """Return the forms that the index remembers for these sources, and parse nothing."""
        keys = {source: canonical_form_key(source) for source in sources}
        with self._cache.database.reading() as connection:
            parsed = CANONICAL_FORMS.recall(connection, keys.values())
            syntax_errors = DIAGNOSTICS.recall(connection, set(keys.values()) - parsed.keys())
        known: dict[str, CanonicalForm] = {
            key: Canonical(ir, tuple(map(Weight.of, weights or ()))) for key, (ir, weights) in parsed.items()
        }
        known |= {key: Failure(**failure) for key, failure in syntax_errors.items()}
        return {source: known[key] for source, key in keys.items() if key in known}

    def _read_packed(self, sources: Collection[str]) -> dict[str, bytes]:
        """Read those sources that are in packs with few requests. `_parse` reads, and reports on, any that is left."""
        with contextlib.suppress(CacheError):
            if packed := self._cache.locate(list(map(blob_name, sources))):
                return {digest_of(data): data for data in self._cache.store.get_many(packed).values()}
        return {}

    def _remember(self, forms: Mapping[str, CanonicalForm]) -> None:
        """Store digests and syntax errors by key. A crash or a lost source is not remembered, since it may pass."""
        digests = {
            key: (form.ir, form.weights_as_json or None) for key, form in forms.items() if isinstance(form, Canonical)
        }
        failures = {key: form for key, form in forms.items() if isinstance(form, Failure)}
        diagnostics = {key: failure.model_dump() for key, failure in failures.items() if failure.kind == "diagnostic"}
        with self._cache.database.writing() as connection:
            CANONICAL_FORMS.remember(connection, digests, self._cache.clock())
            DIAGNOSTICS.remember(connection, diagnostics, self._cache.clock())

    def _parse(self, source: str, given: Mapping[str, bytes]) -> CanonicalForm:
        try:
            text = given[source] if source in given else self._cache.read(source)
        except Outage:
            raise
        except (MissingBlob, CacheError) as error:
            return lost_source(f"the source cannot be read: {error}")
        for _ in range(GIVE_UP_AFTER["crash"]):
            (outcome,) = self._parser.run(SourceRequest(source=text)).outcomes
            if not outcome.failure or outcome.failure.kind != "crash" or outcome.is_over_limit:
                break
        return outcome.failure or Canonical(outcome.ir_digest, outcome.weights)
