"""Temporaries in the caller's memory, by the rule that `workspace_bytes` is worked out for."""

from farm.errors import RunError

_BLOCK_BYTES = 256


class Workspace:
    def __init__(self, address: int, size: int) -> None:
        self._start = self._next = address
        self._end = address + size
        self._sizes: dict[int, int] = {}
        self._freed: dict[int, list[int]] = {}

    def allocate(self, size: int) -> int:
        size = -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
        if freed := self._freed.get(size):
            return freed.pop()
        address, self._next = self._next, self._next + size
        if self._next > self._end:
            have, need = self._end - self._start, self._next - self._start
            raise RunError(f"the workspace has {have:,} bytes, and this call needs at least {need:,}")
        self._sizes[address] = size
        return address

    def free(self, address: int) -> None:
        self._freed.setdefault(self._sizes[address], []).append(address)
