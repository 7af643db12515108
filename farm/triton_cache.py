"""A remote cache backend for Triton, on the server that FARM_SERVER names. Only Triton imports this module."""

import contextlib
import json
import os

from triton.runtime.cache import RemoteCacheBackend

from farm.errors import UsageError
from farm.tool_caches.remote_store import store_for

# A file with this prefix is Triton's JSON list of all the files of one kernel.
_GROUP = "__grp__"


class Backend(RemoteCacheBackend):  # type: ignore[misc]
    """The files of one Triton cache key. TRITON_REMOTE_CACHE_BACKEND names this class."""

    def __init__(self, key: str) -> None:
        if not (url := os.environ.get("FARM_SERVER")):
            raise UsageError("set FARM_SERVER to the URL of the farm that is to be Triton's remote cache")
        self._key = key
        self._store = store_for(url, os.environ.get("FARM_TOKEN"))
        # These files were fetched to check their group, and Triton asks for them next.
        self._members: dict[str, bytes] = {}

    def get(self, filenames: list[str]) -> dict[str, bytes]:
        """Return those of the files that the server has. A group counts only if all of its members are there too."""
        files = {name: self._members.pop(name) if name in self._members else self._fetch(name) for name in filenames}
        return {
            name: data
            for name, data in files.items()
            if data is not None and (not name.startswith(_GROUP) or self._fetch_members(data))
        }

    def put(self, filename: str, data: bytes) -> None:
        self._store.put(f"triton/{self._key}/{filename}", data)

    def _fetch(self, filename: str) -> bytes | None:
        return self._store.get(f"triton/{self._key}/{filename}")

    def _fetch_members(self, group: bytes) -> bool:
        """Fetch a group's files, and return whether all are there. Eviction may have taken only some."""
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
            for name in json.loads(group)["child_paths"]:
                if (data := self._fetch(name)) is None:
                    return False
                self._members[name] = data
            return True
        return False
