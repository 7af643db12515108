"""The interface of an object store, and where things go in one."""

from collections.abc import Mapping
from typing import Protocol


class Store(Protocol):
    def put(self, name: str, data: bytes) -> None:
        """A reader sees the old object or the whole new one, never a part."""

    def get(self, name: str) -> bytes | None: ...

    def lacks(self, sizes: Mapping[str, int]) -> set[str]:
        """Those of these objects that are absent or of another size, as far as can be told without a request."""


def blob_name(digest: str) -> str:
    return f"blobs/{digest[:2]}/{digest}"


def entry_name(key: str) -> str:
    return f"entries/{key[:2]}/{key}.json"
