"""Gives shards their keys, and classifies each as a hit, a known failure or a miss."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

from sqlalchemy import Connection

from cache.index.memos import DIAGNOSTICS
from cache.keys import key_of
from farm.coordination.keying.canonical_forms import Canonical, CanonicalForm
from farm.coordination.keying.parts import diagnostic_key, language_in, parts_of, refusal_in
from workers.spec.messages import Failure
from workers.spec.weights import program_parts


@dataclass
class KeyedShard:
    """A shard with its key. One whose source does not parse has a `failure` and no key."""

    source: str
    target: str
    options: str
    key: str | None = None
    parts: Mapping[str, str] = field(default_factory=dict)
    is_hit: bool = False
    failure: Failure | None = None


def sources_to_parse(shards: Iterable[tuple[str, str]]) -> dict[str, None]:
    """Given each shard's source and options, return in order those sources whose keys need their canonical forms."""
    return dict.fromkeys(source for source, options in shards if not language_in(options))


def key_shards(shards: Iterable[tuple[str, str, str]], forms: Mapping[str, CanonicalForm]) -> list[KeyedShard]:
    """Key each shard, given as its source's digest, its target and its options' JSON."""
    keyed = []
    for source, target, options in shards:
        keyed.append(shard := KeyedShard(source, target, options))
        # Another language's source has no canonical form but its own bytes.
        form = (refusal_in(target, options) or Canonical(source)) if language_in(options) else forms[source]
        if isinstance(form, Failure):
            shard.failure = form
        else:
            shard.parts = parts_of(form.ir, target, options) | form.weights_part
            shard.key = key_of(shard.parts)
    return keyed


def keys_of(keyed: Iterable[KeyedShard]) -> set[str]:
    return {shard.key for shard in keyed if shard.key}


def program_keys_of(keyed: Iterable[KeyedShard]) -> set[str]:
    """Return the keys of the programs of those shards that have weights."""
    return {key_of(program_parts(shard.parts)) for shard in keyed if "weights" in shard.parts}


def classify(connection: Connection, keyed: Iterable[KeyedShard], hits: Container[str]) -> None:
    """Set `is_hit` on each shard whose key is in `hits`, and `failure` on each with a cached diagnostic.

    A build would compile the others.
    """
    misses = []
    for shard in keyed:
        shard.is_hit = shard.key in hits
        if shard.key and not shard.is_hit:
            misses.append((shard, diagnostic_key(shard.source, shard.target, shard.options)))
    known = DIAGNOSTICS.recall(connection, {key for _, key in misses})
    for shard, key in misses:
        shard.failure = Failure(**known[key]) if key in known else None
