"""Packs: many small blobs and entry records in one object, because a bucket charges time and money for each request.

    "KFPACK1\\n" | the table's length, 4 bytes, big-endian | the table: JSON, [[name, size], ...] | the members' bytes

A member has the name that it would have as an object of its own. The index says where each one is. The table is there
so that the index can be rebuilt. A pack is never changed, and its name is never used again. Its id is
16 random hexadecimal digits, and 16 that give the time when its members were first written.
"""

import itertools
import re
import secrets
import struct
import time
from collections.abc import Iterator, Mapping
from typing import BinaryIO, NamedTuple

import orjson

from cache.stores.store import ENTRIES, PACKS, READ_BYTES, ListedObject, Store, digest_in

# A larger blob is an object of its own, for which a request is a small part of the cost.
MAX_PACKED_BYTES = READ_BYTES
# A pack is rewritten to delete a member, and this bounds what that costs.
_MAX_PACK_BYTES = 4 * 2**20
_MAGIC = b"KFPACK1\n"
_HEAD = struct.Struct(">8sI")
_MEMBER_NAME = re.compile(r"blobs/[0-9a-f]{2}/[0-9a-f]{64}|entries/[0-9a-f]{2}/[0-9a-f]{64}\.json")
# Most tables fit in this, so that one request reads them.
_FIRST_READ_BYTES = 2**16


class Place(NamedTuple):
    """Where a member's bytes are. `pack` is the pack's id."""

    pack: str
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


# This maps the names of members to their places. A name that it lacks is an object of its own.
Places = Mapping[str, Place]


def pack_name(pack: str) -> str:
    return f"{PACKS}/{pack[:2]}/{pack}"


def time_of(pack: str) -> int:
    """Return when a pack's members were first written, in nanoseconds since 1970.

    This orders the values that another tool has given one name. A bucket's own times are in whole seconds, and would
    make a pack's copy newer than a later value.
    """
    return int(pack[16:], 16)


def list_packs(store: Store, digit: str) -> dict[str, ListedObject]:
    """List the packs whose ids start with this digit, by id. Other objects in their folder are somebody else's."""
    listed = ((digest_in(each.name), each) for each in store.list(PACKS, digit))
    return {pack: each for pack, each in listed if re.fullmatch("[0-9a-f]{32}", pack) and pack_name(pack) == each.name}


def write_objects(store: Store, blobs: Mapping[str, bytes | BinaryIO], records: Mapping[str, bytes]) -> Places:
    """Store blobs and entry records by name, and return the places of those that went into packs.

    Only a remote store gets packs. Blobs go first, so that no record ever names a blob that is not yet there.
    """
    if not store.is_remote:
        store.put(blobs)
        store.put(records)
        return {}
    small = {name: data for name, data in blobs.items() if isinstance(data, bytes) and len(data) <= MAX_PACKED_BYTES}
    store.put({name: contents for name, contents in blobs.items() if name not in small})
    places: dict[str, Place] = {}
    for members in _in_packs({**small, **records}):
        places |= write_pack(store, members)
    return places


def write_pack(store: Store, members: Mapping[str, bytes], copy_of: str | None = None) -> Places:
    pack = f"{secrets.token_hex(8)}{time_of(copy_of) if copy_of else time.time_ns():016x}"
    table = [(name, len(data)) for name, data in members.items()]
    text = orjson.dumps(table)
    store.put({pack_name(pack): b"".join((_HEAD.pack(_MAGIC, len(text)), text, *members.values()))})
    return _places(pack, _HEAD.size + len(text), table)


def read_table(store: Store, pack: str, size: int) -> Places | None:
    """Return the places of all the members of a pack of this size, or None if it is absent or its table is damaged."""
    start = store.get_range(pack_name(pack), 0, _FIRST_READ_BYTES) or b""
    try:
        magic, length = _HEAD.unpack_from(start)
        if magic != _MAGIC or (end := _HEAD.size + length) > size:
            return None
        if end > len(start):
            start = store.get_range(pack_name(pack), 0, end) or b""
        table = [(str(name), int(member_size)) for name, member_size in orjson.loads(start[_HEAD.size : end])]
    except (struct.error, ValueError, TypeError):
        return None
    is_sound = all(_MEMBER_NAME.fullmatch(name) and member_size >= 0 for name, member_size in table)
    return _places(pack, end, table) if table and is_sound else None


def is_record(name: str) -> bool:
    return name.startswith(ENTRIES)


def _places(pack: str, start: int, table: list[tuple[str, int]]) -> Places:
    offsets = itertools.accumulate((size for _, size in table), initial=start)
    return {name: Place(pack, offset, size) for (name, size), offset in zip(table, offsets, strict=False)}


def _in_packs(objects: Mapping[str, bytes]) -> Iterator[dict[str, bytes]]:
    members: dict[str, bytes] = {}
    size = 0
    for name, data in objects.items():
        if members and size + len(data) > _MAX_PACK_BYTES:
            yield members
            members, size = {}, 0
        members[name] = data
        size += len(data)
    if members:
        yield members
