"""Runs a link task: gathers the kernel's build for each target, and sends them all to the linker."""

from collections.abc import Callable

from cache.keys import digest_of
from cache.records import BadRecord, Entry
from cache.stores.store import Store, blob_name, entry_name
from workers.pools.inputs import Lost
from workers.sandbox.guard import MAX_COMPILES
from workers.spec.messages import Linking, Outcome, Reply, SourceRequest, TaskBatch, lost_source
from workers.spec.weights import ARTIFACT_PREFIX


def link_members(
    store: Store, batch: TaskBatch, members: SourceRequest, send: Callable[[SourceRequest], Reply]
) -> Reply:
    """Link a batch's members, and return a reply with one outcome: the link's, or the first member's failure.

    A member is the kernel's build for one target, and `members` is the request that would compile them all. One that
    is not in the store is compiled again here, and is not stored. Equal keys give equal bytes, so the link is the same.
    """
    assert batch.link
    with_keys = zip(batch.compiles, batch.member_keys, strict=True)
    built = {wanted.target: outcome for wanted, key in with_keys if (outcome := _read_member(store, key))}
    missing = [wanted for wanted in batch.compiles if wanted.target not in built]
    for start in range(0, len(missing), MAX_COMPILES):
        compiles = tuple(missing[start : start + MAX_COMPILES])
        reply = send(members.model_copy(update={"compiles": compiles}))
        for wanted, outcome in zip(compiles, reply.outcomes, strict=True):
            if outcome.failure:
                return reply.model_copy(update={"outcomes": (outcome,)})
            built[wanted.target] = outcome
    # A link is the only task of its batch, so these are the parts of the link's own key.
    toolchain, data = batch.parts[0]["toolchain"], _weights_to_embed(store, batch, members.source, send)
    linking = Linking(link=batch.link, toolchain=toolchain, built=built, weights=batch.weights, weight_data=data)
    return send(SourceRequest(source=members.source, linking=linking))


def _weights_to_embed(
    store: Store, batch: TaskBatch, source: bytes, send: Callable[[SourceRequest], Reply]
) -> dict[str, bytes]:
    """Return the weights by digest, or none if they are too large for the object. Raise `Lost` if one is damaged."""
    assert batch.link
    weights = {weight.digest: weight for weight in batch.weights if weight.digest}
    if sum(weight.size for weight in weights.values()) > batch.link.max_embedded_bytes:
        return {}
    found = store.get_many(list(map(blob_name, weights)))
    data = {digest: found.get(blob_name(digest), b"") for digest in weights}
    if damaged := [digest for digest in weights if digest_of(data[digest]) != digest]:
        held = send(SourceRequest(source=source, step="weights")).outcomes[0].artifacts
        if lost := [digest for digest in damaged if digest not in held]:
            raise Lost(lost, lost_source(f"the weight '{weights[lost[0]].name}', {lost[0]}, is damaged in the cache"))
        data |= {digest: held[digest] for digest in damaged}
    return data


def _read_member(store: Store, key: str) -> Outcome | None:
    """Read a built member, without its weights. Return None if its record or any blob is missing or damaged."""
    try:
        entry = Entry.from_record(store.get(entry_name(key)) or b"")
    except BadRecord:
        return None
    digests = {name: digest for name, digest in entry.artifacts.items() if not name.startswith(ARTIFACT_PREFIX)}
    found = store.get_many(list(map(blob_name, digests.values())))
    artifacts = {name: found.get(blob_name(digest), b"") for name, digest in digests.items()}
    is_whole = entry.key == key and digests == {name: digest_of(data) for name, data in artifacts.items()}
    return Outcome(artifacts=artifacts, metadata=entry.metadata) if is_whole else None
