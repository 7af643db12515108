"""A remote cache backend for Triton, on the server that FARM_SERVER names. Only Triton imports this module."""

import contextlib
import functools
import json
import logging
import os
import time
from urllib.parse import quote

from triton.runtime.cache import RemoteCacheBackend

from farm.client.transport import Transport
from farm.errors import AccessDenied, FarmError, UsageError

_log = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 10
# The server is left alone this long after a failure, so that an outage does not cost a time-out for every file.
_REST_SECONDS = 60
# A file with this prefix is Triton's JSON list of all the files of one kernel.
_GROUP = "__grp__"


class _Server:
    """A connection on which a failure is logged and counts as a miss, since Triton catches no exceptions."""

    def __init__(self, url: str, token: str | None) -> None:
        # The transport is made at the first request, so that a bad URL or token is a miss too.
        self._connect = functools.cache(lambda: Transport(url, token, retry_seconds=0, timeout=_TIMEOUT_SECONDS))
        self._resting_until = 0.0
        self._may_write = True

    def exchange(self, method: str, path: str, content: bytes | None = None) -> bytes | None:
        """Make a request and return its body, or None for a miss or a failure."""
        if time.monotonic() < self._resting_until or (method == "PUT" and not self._may_write):
            return None
        try:
            response = self._connect().request(method, path, allow=404, content=content)
        except FarmError as error:
            if method == "PUT" and isinstance(error, AccessDenied):
                self._may_write = False
                _log.info("kernel-farm's cache is read-only: %s", error)
            elif method == "PUT" and isinstance(error, UsageError):
                _log.warning("kernel-farm's cache refused a file: %s", error)
            else:
                self._resting_until = time.monotonic() + _REST_SECONDS
                _log.warning("kernel-farm's cache is not used for the next minute: %s", error)
            return None
        return response.content if response.is_success else None


@functools.lru_cache(maxsize=1)
def _server(pid: int, url: str, token: str | None) -> _Server:
    """Share one connection among the backends, which Triton makes for each kernel. A forked process gets its own."""
    return _Server(url, token)


class Backend(RemoteCacheBackend):  # type: ignore[misc]
    """The files of one Triton cache key. TRITON_REMOTE_CACHE_BACKEND names this class."""

    def __init__(self, key: str) -> None:
        if not (url := os.environ.get("FARM_SERVER")):
            raise UsageError("set FARM_SERVER to the URL of the farm that is to be Triton's remote cache")
        self._key = key
        self._server = _server(os.getpid(), url, os.environ.get("FARM_TOKEN"))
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
        self._server.exchange("PUT", self._path(filename), data)

    def _fetch(self, filename: str) -> bytes | None:
        return self._server.exchange("GET", self._path(filename))

    def _fetch_members(self, group: bytes) -> bool:
        """Fetch a group's files, and return whether all are there. Eviction may have taken only some."""
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
            for name in json.loads(group)["child_paths"]:
                if (data := self._fetch(name)) is None:
                    return False
                self._members[name] = data
            return True
        return False

    def _path(self, filename: str) -> str:
        return f"/triton/{quote(self._key, safe='')}/{quote(filename, safe='')}"
