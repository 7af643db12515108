"""The object that gives a store its format and its identity."""

import json
import uuid

from cache.errors import CacheError
from cache.stores.store import Store

STORE_FORMAT = 1
MARKER = "store.json"


def store_id(store: Store) -> str | None:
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
    new_id = uuid.uuid4().hex
    store.put({MARKER: json.dumps({"format": STORE_FORMAT, "id": new_id}).encode()})
    store.flush([MARKER])
    return new_id
