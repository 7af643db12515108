"""Counts the cycles that one access of a warp to shared memory loses to bank conflicts, on sm_80, sm_90 and gfx942.

All three have 32 banks of 4 bytes, and serve a warp in groups of lanes that together move 128 bytes. A group takes as
many cycles as its busiest bank has distinct words. Lanes that want the same word share it.
"""

import functools
from collections import Counter

from benchmarks.yardstick.warps import Lanes

Groups = tuple[tuple[int, ...], ...]
_BANKS, _BANK_BYTES = 32, 4
_IDLE = -1

# AMD's ds_read_b128 pairs runs of four lanes that are not adjacent, as Composable Kernel's manual lists them.
AMD_READ_128_GROUPS: Groups = tuple(
    tuple(half + first + lane for first in pair for lane in range(4))
    for half in (0, 32)
    for pair in ((0, 20), (4, 16), (8, 28), (12, 24))
)


def adjacent_groups(lanes: int, bytes_per_lane: int) -> Groups:
    size = _BANKS * _BANK_BYTES // max(bytes_per_lane, _BANK_BYTES)
    return tuple(tuple(range(first, first + size)) for first in range(0, lanes, size))


def extra_cycles(addresses: Lanes, enabled: Lanes, bytes_per_lane: int, groups: Groups) -> int | None:
    """Return the cycles beyond one for each group, or None if a lane's address, or whether it has one, is unknown."""
    used = [lane for group in groups for lane in group]
    if not groups or ((addresses | enabled) < 0)[used][enabled[used] != 0].any():
        return None
    words = addresses // _BANK_BYTES
    words[enabled == 0] = _IDLE
    return _extra_cycles(tuple(words.tolist()), -(-bytes_per_lane // _BANK_BYTES), groups)


@functools.cache
def _extra_cycles(first_words: tuple[int, ...], words_per_lane: int, groups: Groups) -> int:
    def cycles(group: tuple[int, ...]) -> int:
        firsts = {first_words[lane] for lane in group} - {_IDLE}
        words = {first + at for first in firsts for at in range(words_per_lane)}
        return max(Counter(word % _BANKS for word in words).values(), default=1)

    return sum(cycles(group) - 1 for group in groups)
