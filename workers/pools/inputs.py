"""Reads from the store what a batch needs: its source, a kernel's description, or the pieces of an assembly."""

import functools
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

from cache.keys import digest_of
from cache.records import Entry
from cache.stores.store import Store, blob_name
from cache.stores.urls import open_store
from workers.spec.links import files_of
from workers.spec.messages import PIECE_FETCH, Failure, Outcome, Reply, SourceRequest, TaskBatch, lost_source
from workers.spec.plans import Plan

# A bucket is read with this many requests at once.
_READERS = 16
_LOST_PIECE = Failure(kind="fault", stage=PIECE_FETCH, message="a piece of a model has left the cache")


class Lost(Exception):
    """Blobs that a batch needs are missing or damaged, so all its tasks end with this failure."""

    def __init__(self, digests: Collection[str], failure: Failure) -> None:
        self.digests = tuple(digests)
        self.failure = failure


def request_for(store: Store, batch: TaskBatch) -> SourceRequest:
    """Return what to ask of the compiler. Raise `Lost` if the store cannot supply it."""
    assert batch.step != "bind"
    source, pieces = b"", list[Outcome]()
    if batch.step == "kernel":
        source = _descriptions(store.url, batch.plan)[batch.source]
    elif batch.step == "host":
        source = _read(store, [batch.source], _LOST_PIECE)[batch.source]
    elif batch.step == "assembly":
        pieces = _read_entries(store, batch.inputs)
    else:
        source = _source(store, batch)
    digests = sorted({digest for each in batch.compiles for digest in files_of(each.options)})
    files = _read(store, digests, lost_source("a file that the source includes is missing or damaged"))
    return SourceRequest(source=source, compiles=batch.compiles, step=batch.step, pieces=tuple(pieces), files=files)


def check_programs(store: Store, programs: Sequence[Entry]) -> None:
    """Raise `Lost` unless the store still has the blobs of the programs that are to be given weights."""
    sizes = {digest: size for entry in programs for digest, size in entry.sizes.items()}
    if lost := _missing(store, sizes):
        raise Lost(lost, _LOST_PIECE)


def weights_to_store(store: Store, batch: TaskBatch, send: Callable[[SourceRequest], Reply]) -> dict[str, bytes]:
    """Return, by digest, the weights that the store lacks and the source holds. Raise `Lost` for any other it lacks."""
    if not (missing := _missing(store, {weight.digest: weight.size for weight in batch.weights if weight.digest})):
        return {}
    held = send(SourceRequest(source=_source(store, batch), step="weights")).outcomes[0].artifacts
    if lost := [weight for weight in batch.weights if weight.digest in missing and weight.digest not in held]:
        others = f", and so are {len(lost) - 1} others" if len(lost) > 1 else ""
        message = f"the weight '{lost[0].name}', {lost[0].digest}, is missing from the cache{others}"
        raise Lost([weight.digest for weight in lost], lost_source(message))
    return {digest: held[digest] for digest in missing}


def _missing(store: Store, sizes: dict[str, int]) -> set[str]:
    names = store.find_missing({blob_name(digest): size for digest, size in sizes.items()}) if sizes else set()
    return {digest for digest in sizes if blob_name(digest) in names}


def _source(store: Store, batch: TaskBatch) -> bytes:
    return _read(store, [batch.source], lost_source(f"the source {batch.source} is missing or damaged"))[batch.source]


@functools.lru_cache(maxsize=4)
def _descriptions(store: str, plan: str) -> dict[str, bytes]:
    """Return a plan's kernels by digest. A worker gets many kernels of one plan, and reads it only for the first."""
    kernels = Plan.unpack(_read(open_store(store), [plan], _LOST_PIECE)[plan]).kernels
    return {digest_of(description): description for description in kernels}


def _read_entries(store: Store, entries: Sequence[Entry]) -> list[Outcome]:
    blobs = _read(store, list({digest for entry in entries for digest in entry.sizes}), _LOST_PIECE)
    return [
        Outcome(artifacts={name: blobs[digest] for name, digest in entry.artifacts.items()}, metadata=entry.metadata)
        for entry in entries
    ]


def _read(store: Store, digests: Sequence[str], if_lost: Failure) -> dict[str, bytes]:
    names = list(map(blob_name, digests))
    if store.is_remote and len(names) > 1:
        with ThreadPoolExecutor(_READERS) as readers:
            contents = list(readers.map(store.get, names))
    else:
        contents = list(map(store.get, names))
    pairs = zip(digests, contents, strict=True)
    intact = {digest: data for digest, data in pairs if data is not None and digest_of(data) == digest}
    if len(intact) < len(digests):
        raise Lost(set(digests) - intact.keys(), if_lost)
    return intact
