"""`store.json`, the object that records a store's format and gives it a random id."""

import json
import uuid

from cache.errors import CacheError
from cache.stores.store import Store

STORE_FORMAT = 1
MARKER = "store.json"


def store_id(store: Store) -> str | None:
    """Return the store's id, or None if it has no marker yet. Raise if the marker is damaged or too new."""
    if (marker := store.get(MARKER)) is None:
        return None
    try:
        fields = json.loads(marker)
        if fields["format"] > STORE_FORMAT:
            raise CacheError(f"the store {store.url} was written by a later kernel-farm: upgrade")
        return str(fields["id"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise CacheError(f"{MARKER} in the store {store.url} is not kernel-farm's, or is damaged: remove it") from None


def mark(store: Store) -> str:
    """Give the store a new id, and return it."""
    new_id = uuid.uuid4().hex
    store.put({MARKER: json.dumps({"format": STORE_FORMAT, "id": new_id}).encode()})
    store.flush([MARKER])
    return new_id
