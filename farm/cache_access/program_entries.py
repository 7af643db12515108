"""Derives, from a shard's entry, the entry of its program, with which new values of its weights compile nothing."""

from cache.keys import key_of
from cache.records import Entry
from farm.runtime.artifact_folder import code_among
from workers.spec.links import LINK
from workers.spec.weights import program_parts


def program_entry(entry: Entry) -> Entry | None:
    """Return the entry without its weights, or None if it has none or is a link, whose code names their digests."""
    if "weights" not in entry.parts or entry.parts["target"] == LINK:
        return None
    parts, artifacts = program_parts(entry.parts), code_among(entry.artifacts)
    sizes = {digest: entry.sizes[digest] for digest in artifacts.values()}
    return Entry(key_of(parts), parts, artifacts, sizes, entry.metadata)
