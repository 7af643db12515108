"""Reads from the store what a batch needs: its source, a kernel's description, or the pieces of an assembly."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType

from cachetools import LRUCache, cached

from cache.keys import digest_of
from cache.records import Entry
from cache.stores.packs import pack_name
from cache.stores.store import Store, blob_name
from cache.stores.unpacking import UnpackingStore
from cache.stores.urls import open_store
from workers.spec.links import files_of
from workers.spec.messages import (
    PIECE_FETCH,
    PIECE_STEPS,
    Assignment,
    Failure,
    Outcome,
    Reply,
    SourceRequest,
    TaskBatch,
    lost_source,
)
from workers.spec.plans import Plan

_PAGE_BYTES, _KEPT_PAGES = 2**18, 32
_LOST_PIECE = Failure(kind="fault", stage=PIECE_FETCH, message="a piece of a model has left the cache")
_LOST_FILE = lost_source("a file that the source includes is missing or damaged")
_NOTHING: Mapping[str, bytes] = MappingProxyType({})


class Lost(Exception):
    """Blobs that a batch needs are missing or damaged, so all its tasks end with this failure."""

    def __init__(self, digests: Collection[str], failure: Failure) -> None:
        self.digests = tuple(digests)
        self.failure = failure


def blobs_to_read(batch: TaskBatch) -> set[str]:
    """Return the digests of the blobs that a worker may read or look for, apart from those of a link's members."""
    weights = (weight.digest for weight in batch.weights if weight.digest)
    return {batch.plan or batch.source, *_files(batch), *weights}.union(*(entry.sizes for entry in batch.inputs))


def store_of(assignment: Assignment) -> Store:
    store, places = open_store(assignment.store), assignment.places
    return (
        UnpackingStore(store, lambda names: {name: places[name] for name in names if name in places})
        if places
        else store
    )


def fetch_packed_sources(store: Store, assignment: Assignment) -> dict[str, bytes]:
    """Read the small sources and their files, by name, for all the batches.

    A job's sources lie in a pack in the order in which they are built. So the pack is read in pages, and the page that
    one assignment needed mostly serves this worker's next ones too.
    """
    if not assignment.places:
        return {}
    compiled = (batch for batch in assignment.batches if batch.step not in ("bind", *PIECE_STEPS))
    names = {blob_name(digest) for batch in compiled for digest in (batch.source, *_files(batch))}

    def read(name: str) -> bytes:
        pack, offset, size = assignment.places[name]
        numbers = range(offset // _PAGE_BYTES, (offset + size - 1) // _PAGE_BYTES + 1)
        start = offset % _PAGE_BYTES
        return b"".join(_page(store, pack, number) for number in numbers)[start : start + size]

    in_order = sorted(names & assignment.places.keys(), key=assignment.places.__getitem__)
    # One that came back wrong is left out. It is then read again alone, in case the fault has passed.
    return {name: data for name in in_order if blob_name(digest_of(data := read(name))) == name}


@cached(LRUCache(_KEPT_PAGES), key=lambda store, pack, number: (pack, number), lock=threading.Lock())
def _page(store: Store, pack: str, number: int) -> bytes:
    """Read one page of a pack. Packs never change and their ids are never reused, so a cached page stays right."""
    return store.get_range(pack_name(pack), number * _PAGE_BYTES, _PAGE_BYTES) or b""


def request_for(store: Store, batch: TaskBatch, fetched: Mapping[str, bytes]) -> SourceRequest:
    """Return what to ask of the compiler, reading what has not been `fetched`. Raise `Lost` if the store lacks any."""
    assert batch.step != "bind"
    source, pieces = b"", list[Outcome]()
    if batch.step == "kernel":
        source = _descriptions(store, batch.plan)[batch.source]
    elif batch.step == "host":
        source = _read(store, [batch.source], _LOST_PIECE)[batch.source]
    elif batch.step == "assembly":
        pieces = _read_entries(store, batch.inputs)
    else:
        source = _source(store, batch, fetched)
    files = _read(store, _files(batch), _LOST_FILE, fetched)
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


def _files(batch: TaskBatch) -> list[str]:
    return sorted({digest for each in batch.compiles for digest in files_of(each.options)})


def _source(store: Store, batch: TaskBatch, fetched: Mapping[str, bytes] = _NOTHING) -> bytes:
    if_lost = lost_source(f"the source {batch.source} is missing or damaged")
    return _read(store, [batch.source], if_lost, fetched)[batch.source]


@cached(LRUCache(4), key=lambda store, plan: (store.url, plan), lock=threading.Lock())
def _descriptions(store: Store, plan: str) -> dict[str, bytes]:
    """Return a plan's kernels by digest. A worker gets many kernels of one plan, and reads it only for the first."""
    kernels = Plan.unpack(_read(store, [plan], _LOST_PIECE)[plan]).kernels
    return {digest_of(description): description for description in kernels}


def _read_entries(store: Store, entries: Sequence[Entry]) -> list[Outcome]:
    blobs = _read(store, list({digest for entry in entries for digest in entry.sizes}), _LOST_PIECE)
    return [
        Outcome(artifacts={name: blobs[digest] for name, digest in entry.artifacts.items()}, metadata=entry.metadata)
        for entry in entries
    ]


def _read(
    store: Store, digests: Sequence[str], if_lost: Failure, fetched: Mapping[str, bytes] = _NOTHING
) -> dict[str, bytes]:
    names = list(map(blob_name, digests))
    read = store.get_many([name for name in names if name not in fetched])
    pairs = ((digest, fetched.get(name, read.get(name))) for digest, name in zip(digests, names, strict=True))
    intact = {digest: data for digest, data in pairs if data is not None and digest_of(data) == digest}
    if len(intact) < len(digests):
        raise Lost(set(digests) - intact.keys(), if_lost)
    return intact
