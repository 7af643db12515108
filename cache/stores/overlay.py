"""A folder laid over a store that cannot be written. Reads see both, and changes go to the folder alone."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import BinaryIO

from cache.errors import Unwritable
from cache.stores.store import ListedObject, Store

# An overlay's URL is its two stores' URLs joined by this character, which no path or key can hold.
SEPARATOR = "\0"


class OverlayStore(Store):
    """`upper` is the folder that takes the changes. An object is missing only if both stores lack it."""

    def __init__(self, upper: Store, lower: Store) -> None:
        self.url = f"{upper.url}{SEPARATOR}{lower.url}"
        self.is_remote = lower.is_remote
        self._upper = upper
        self._lower = lower

    def put(self, objects: Mapping[str, bytes | BinaryIO]) -> None:
        self._upper.put(objects)

    def flush(self, names: Collection[str]) -> None:
        self._upper.flush(names)

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[Iterator[bytes] | None]:
        with contextlib.ExitStack() as opened:
            if (pieces := opened.enter_context(self._upper.open(name))) is None:
                # Another user's file that this one may not even read is a miss.
                with contextlib.suppress(Unwritable):
                    pieces = opened.enter_context(self._lower.open(name))
            yield pieces

    def get_range(self, name: str, offset: int, size: int) -> bytes | None:
        data = self._upper.get_range(name, offset, size)
        return self._lower.get_range(name, offset, size) if data is None else data

    def open_file(self, name: str) -> BinaryIO | None:
        if file := self._upper.open_file(name):
            return file
        with contextlib.suppress(Unwritable):
            return self._lower.open_file(name)
        return None

    def known_missing(self, sizes: Mapping[str, int]) -> set[str]:
        return self._upper.known_missing({name: sizes[name] for name in self._lower.known_missing(sizes)})

    def find_missing(self, sizes: Mapping[str, int]) -> set[str]:
        return self._lower.find_missing({name: sizes[name] for name in self._upper.find_missing(sizes)})

    def list(self, folder: str, digit: str) -> Iterator[ListedObject]:
        """List only the upper store, since `delete` can remove nothing else."""
        return self._upper.list(folder, digit)

    def delete(self, names: Collection[str]) -> None:
        self._upper.delete(names)
