"""Parses the ActionResult, Tree and Directory messages of Bazel's cache, and returns the blobs that they refer to."""

import re
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from google.protobuf.message import DecodeError, Message

from api.protocols import reapi
from cache.keys import DIGEST_PATTERN, digest_of
from cache.namespaces import Blob

# A real output takes at least 70 bytes, so no real message within the limit on bytes has this many.
MAX_ITEMS = 500_000
# Every cache holds this blob by definition, whether or not anybody has uploaded it.
EMPTY = Blob(digest_of(b""), 0)
_SHA256 = re.compile(DIGEST_PATTERN)
_Message = TypeVar("_Message", bound=Message)


class Malformed(ValueError):
    """The bytes are not a message that Bazel could use."""


class Outputs(NamedTuple):
    """The blobs that an ActionResult names."""

    # These include the output streams.
    files: set[Blob]
    trees: set[Blob]
    # These are the root Directory messages of the output directories that have no Tree.
    roots: set[Blob]


def is_valid(digest: reapi.Digest) -> bool:
    """Return whether a digest is a SHA-256 and a size."""
    return digest.size_bytes >= 0 and _SHA256.fullmatch(digest.hash) is not None


def parse_result(data: bytes) -> reapi.ActionResult:
    result = _parse(reapi.ActionResult, data, lists=(2, 3), tags_per_item=3)
    _check_count("ActionResult", len(result.output_files) + len(result.output_directories))
    return result


def outputs_of_result(data: bytes) -> Outputs:
    result = parse_result(data)
    streams = [stream for stream in (result.stdout_digest, result.stderr_digest) if stream.ListFields()]
    # `ListFields` gives the fields that are set. So this finds a result with nothing but empty digests for its streams.
    is_bare = not streams and all(field.name.endswith("_digest") for field, _ in result.ListFields())
    if is_bare and not reapi.ActionResultSymlinks.FromString(data).ListFields():
        raise Malformed("the ActionResult names no output, so a hit on it would deliver nothing")
    return Outputs(
        _blobs([*(file.digest for file in result.output_files), *streams]),
        _blobs(each.tree_digest for each in result.output_directories if each.HasField("tree_digest")),
        _blobs(each.root_directory_digest for each in result.output_directories if not each.HasField("tree_digest")),
    )


def files_of_tree(data: bytes) -> set[Blob]:
    tree = _parse(reapi.Tree, data, lists=(1, 2), tags_per_item=5)
    _check_count("Tree", len(tree.children))
    directories = [tree.root, *tree.children]
    _check_count("Tree", sum(len(directory.files) for directory in directories))
    return _blobs(file.digest for directory in directories for file in directory.files)


def children_of_directory(data: bytes) -> tuple[set[Blob], set[Blob]]:
    """Return the blobs of a Directory's files, and those of its subdirectories."""
    directory = _parse(reapi.Directory, data, lists=(1, 2), tags_per_item=5)
    _check_count("Directory", len(directory.files) + len(directory.directories))
    return _blobs(file.digest for file in directory.files), _blobs(each.digest for each in directory.directories)


def _parse(kind: type[_Message], data: bytes, lists: tuple[int, ...], tags_per_item: int) -> _Message:
    """Parse a message whose repeated fields, at any depth, have the numbers in `lists`.

    An item that takes two bytes on the wire can take a hundred in memory. But each starts with its field's tag, so the
    bytes that look like such a tag bound the items before any is built. A real item has up to `tags_per_item` of them.
    """
    if len(data) > 2 * MAX_ITEMS:
        # A tag's top bit is set if it is written in more bytes than it needs.
        tags = sum(data.count(number << 3 | 2 | top_bit) for number in lists for top_bit in (0, 128))
        _check_count(kind.__name__, tags // tags_per_item)
    try:
        return kind.FromString(data)
    except DecodeError:
        raise Malformed(f"the bytes are not a protobuf of Bazel's type {kind.__name__}") from None


def _check_count(kind: str, items: int) -> None:
    if items > MAX_ITEMS:
        raise Malformed(f"the {kind} has more than the limit of {MAX_ITEMS:,} items")


def _blobs(digests: Iterable[reapi.Digest]) -> set[Blob]:
    blobs = {Blob(digest.hash, digest.size_bytes) for digest in digests}
    if not all(blob == EMPTY or (blob.size > 0 and _SHA256.fullmatch(blob.digest)) for blob in blobs):
        raise Malformed("an output lacks a SHA-256 and a size by which it could be fetched")
    return blobs
