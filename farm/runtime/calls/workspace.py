"""Temporaries in the caller's memory, by the rule that `workspace_bytes` is worked out for."""

from farm.errors import RunError

_BLOCK_BYTES = 256


def whole_blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


class Workspace:
    """Temporaries fill it from the start. Copies of the caller's tensors fill it from the end."""

    def __init__(self, address: int, size: int, for_temporaries: int) -> None:
        self._start = self._next = address
        self._end = address + size
        self._reserved_end = address + for_temporaries
        self._copies_start = address + size // _BLOCK_BYTES * _BLOCK_BYTES
        self._sizes: dict[int, int] = {}
        self._freed: dict[int, list[int]] = {}

    def __contains__(self, address: int) -> bool:
        return address in self._sizes

    def allocate(self, size: int) -> int | None:
        """None if the room is there but a copy took it, which only a program of dynamic shapes can meet."""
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
        """A block that lasts for the whole call, if the temporaries leave enough."""
        if (address := self._copies_start - whole_blocks(size)) < max(self._next, self._reserved_end):
            return None
        self._copies_start = address
        return address
