"""Parses Bazel's ActionResult and Tree protobufs, and returns the blobs that they refer to.

Only the fields of the Remote Execution API that are needed for that are declared, so no generated code is required.
"""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from cache.keys import DIGEST_PATTERN, digest_of
from cache.namespaces import Blob

# A real output takes at least 70 bytes, so no real message within the limit on bytes has this many.
MAX_ITEMS = 500_000
_EMPTY = Blob(digest_of(b""), 0)
# These are protobuf's wire types, and the widths of the two fixed ones.
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {"string": _Field.TYPE_STRING, "int64": _Field.TYPE_INT64, "bytes": _Field.TYPE_BYTES}
# This gives each field's number and type. A type in a list marks a repeated field.
_MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Digest": {"hash": (1, "string"), "size_bytes": (2, "int64")},
    # An OutputFile and a FileNode agree on this field.
    "File": {"digest": (2, "Digest")},
    "Directory": {"files": (1, ["File"])},
    "Tree": {"root": (1, "Directory"), "children": (2, ["Directory"])},
    "OutputDirectory": {"tree_digest": (3, "Digest")},
    "ActionResult": {
        "output_files": (2, ["File"]),
        "output_directories": (3, ["OutputDirectory"]),
        "stdout_raw": (5, "bytes"),
        "stdout_digest": (6, "Digest"),
        "stderr_raw": (7, "bytes"),
        "stderr_digest": (8, "Digest"),
        "output_file_symlinks": (10, ["bytes"]),
        "output_directory_symlinks": (11, ["bytes"]),
        "output_symlinks": (12, ["bytes"]),
    },
}


class Malformed(ValueError):
    """The bytes are not a message that Bazel could use."""


def _message_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="action_results.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field, (number, kind) in fields.items():
            element, label = (
                (kind, _Field.LABEL_OPTIONAL) if isinstance(kind, str) else (kind[0], _Field.LABEL_REPEATED)
            )
            typed = {"type": _SCALARS[element]} if element in _SCALARS else {"type_name": f".{element}"}
            message.field.add(name=field, number=number, label=label, **typed)
    return dict(message_factory.GetMessages([file], descriptor_pool.DescriptorPool()))


_CLASSES = _message_classes()


def blobs_of_result(data: bytes) -> tuple[set[Blob], set[Blob]]:
    """Return the blobs of an ActionResult's files and output streams, and those of its directories' trees."""
    result = _parse("ActionResult", data, depth=1)
    streams = [stream for stream in (result.stdout_digest, result.stderr_digest) if stream.ListFields()]
    # `ListFields` gives the fields that are set. So this finds a result with nothing but empty digests for its streams.
    if not streams and all(field.name.endswith("_digest") for field, _ in result.ListFields()):
        raise Malformed("the ActionResult names no output, so a hit on it would deliver nothing")
    files = [*(file.digest for file in result.output_files), *streams]
    return _blobs(files), _blobs([directory.tree_digest for directory in result.output_directories])


def blobs_of_tree(data: bytes) -> set[Blob]:
    """Return the blobs of all the files in a Tree."""
    tree = _parse("Tree", data, depth=2)
    return _blobs([file.digest for directory in (tree.root, *tree.children) for file in directory.files])


def _parse(name: str, data: bytes, depth: int) -> Any:
    """Parse a message whose repeated fields lie within `depth` levels.

    The items are counted first, since one that takes two bytes on the wire can take a hundred in memory.
    """
    try:
        # Each item takes two bytes or more, so a shorter message cannot have too many.
        items_past_limit = islice(_fields(memoryview(data), depth), MAX_ITEMS, None)
        if len(data) > 2 * MAX_ITEMS and any(items_past_limit):
            raise Malformed(f"the {name} has more than the limit of {MAX_ITEMS:,} items")
        return _CLASSES[name].FromString(data)
    # `_fields` raises IndexError on a message that is cut short, and KeyError on an unknown wire type.
    except (DecodeError, IndexError, KeyError):
        raise Malformed(f"the body is not a protobuf of Bazel's type {name}") from None


def _fields(data: memoryview, depth: int) -> Iterator[bool]:
    """Yield once for each field on the wire, down to `depth` levels, without building any."""
    position = 0
    while position < len(data):
        tag, position = _varint(data, position)
        wire_type = tag & 7
        if wire_type == _VARINT:
            _, position = _varint(data, position)
        elif wire_type == _DELIMITED:
            size, start = _varint(data, position)
            position = start + size
            if depth > 1:
                yield from _fields(data[start:position], depth - 1)
        else:
            position += _FIXED_BYTES[wire_type]
        yield True


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    """Read a variable-length integer, and return it with the position after it."""
    value = 0
    for count in range(10):
        value |= (data[position + count] & 127) << 7 * count
        if data[position + count] < 128:
            return value, position + count + 1
    raise DecodeError


def _blobs(digests: list[Any]) -> set[Blob]:
    """Convert Digest messages to blobs. The empty blob is left out, since every cache holds it by definition."""
    blobs = {Blob(digest.hash, digest.size_bytes) for digest in digests} - {_EMPTY}
    if not all(blob.size > 0 and re.fullmatch(DIGEST_PATTERN, blob.digest) for blob in blobs):
        raise Malformed("an output of the ActionResult lacks a SHA-256 and a size by which it could be fetched")
    return blobs
