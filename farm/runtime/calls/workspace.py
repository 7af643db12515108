"""Allocates temporaries in the caller's memory, by the rule for which the compiler computed `workspace_bytes`.

Each size is rounded up to whole blocks. A freed block is reused only for exactly its own size, and any other request
takes the next bytes.
"""

from farm.errors import RunError
from farm.runtime.abi import WORKSPACE_GRANULE


def whole_blocks(size: int) -> int:
    """Round a size up to the bytes that it takes in a workspace."""
    return -(-size // WORKSPACE_GRANULE) * WORKSPACE_GRANULE


class Workspace:
    """One call's workspace. Temporaries fill it from the start, and copies of the caller's tensors from the end."""

    def __init__(self, address: int, size: int, for_temporaries: int) -> None:
        """Copies stay out of the first `for_temporaries` bytes, which is 0 if the temporaries' size is not known."""
        self._start = self._next = address
        self._end = address + size
        self._reserved_end = address + for_temporaries
        self._copies_start = address + size // WORKSPACE_GRANULE * WORKSPACE_GRANULE
        # These give each temporary's size by its address, and the addresses of the freed ones by their size.
        self._sizes: dict[int, int] = {}
        self._freed: dict[int, list[int]] = {}

    def __contains__(self, address: int) -> bool:
        return address in self._sizes

    def allocate(self, size: int) -> int | None:
        """Return a temporary's address, or None if a copy has taken its room, as only dynamic shapes can cause.

        Raise RunError if the workspace would be too small even without the copies.
        """
        size = whole_blocks(size)
        if freed := self._freed.get(size):
            return freed.pop()
        if (end := self._next + size) > self._end:
            have, need = self._end - self._start, end - self._start
            raise RunError(f"the workspace has {have:,} bytes, and this call needs at least {need:,}")
        if end > self._copies_start:
            return None
        address, self._next = self._next, end
        self._sizes[address] = size
        return address

    def free(self, address: int) -> None:
        self._freed.setdefault(self._sizes[address], []).append(address)

    def room_for_copy(self, size: int) -> int | None:
        """Return the address of a block that lasts for the whole call, or None if the temporaries need that room."""
        if (address := self._copies_start - whole_blocks(size)) < max(self._next, self._reserved_end):
            return None
        self._copies_start = address
        return address
