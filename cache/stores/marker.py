"""`store.json`, the object that records a store's format and gives it a random id."""

import json
import uuid
from typing import NamedTuple

from cache.errors import CacheError, Outage
from cache.stores.store import Store

# Format 2 adds packs. A folder has none, and stays at format 1.
_FOLDER_FORMAT, _LATEST_FORMAT = 1, 2
MARKER = "store.json"


class Marker(NamedTuple):
    format: int
    id: str


def store_id(store: Store) -> str | None:
    """Return the store's id, or None if it has no marker yet."""
    return marker.id if (marker := read_marker(store)) else None


def read_marker(store: Store) -> Marker | None:
    """Return the store's marker, or None if it has none yet. Raise if the marker is damaged or too new."""
    if (marker := store.get(MARKER)) is None:
        return None
    try:
        fields = json.loads(marker)
        if fields["format"] > _LATEST_FORMAT:
            raise CacheError(f"the store {store.url} was written by a later kernel-farm: upgrade")
        return Marker(fields["format"], str(fields["id"]))
    except (ValueError, KeyError, TypeError, RecursionError):
        raise CacheError(f"{MARKER} in the store {store.url} is not kernel-farm's, or is damaged: remove it") from None


def mark(store: Store) -> str:
    """Give the store a new id, and return it."""
    _write(store, new_id := uuid.uuid4().hex)
    return new_id


def upgrade(store: Store, marker: Marker) -> None:
    """Raise a bucket's format before it gets a pack. A release that knows no packs would sweep away what they need."""
    if marker.format < _format_of(store):
        try:
            _write(store, marker.id)
        except CacheError as error:
            # A process that may not write cannot write packs either, and may still read. After an outage, it could.
            if isinstance(error, Outage):
                raise


def _format_of(store: Store) -> int:
    return _LATEST_FORMAT if store.is_remote else _FOLDER_FORMAT


def _write(store: Store, its_id: str) -> None:
    store.put({MARKER: json.dumps(Marker(_format_of(store), its_id)._asdict()).encode()})
    store.flush([MARKER])
