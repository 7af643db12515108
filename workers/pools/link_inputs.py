"""Gathers what a link joins."""

from collections.abc import Callable

from cache.keys import digest_of
from cache.records import BadRecord, Entry
from cache.stores.store import Store, blob_name, entry_name
from workers.sandbox.guard import MAX_ORDERS
from workers.spec.messages import Errand, Linking, Outcome, Reply, Request


def link_members(store: Store, errand: Errand, members: Request, compile_request: Callable[[Request], Reply]) -> Reply:
    """A member that is not in the store is compiled here. Equal keys give equal bytes, so the link is the same."""
    assert errand.link
    stored = zip(errand.orders, errand.member_keys, strict=True)
    built = {order.target: outcome for order, key in stored if (outcome := _read(store, key))}
    missing = [order for order in errand.orders if order.target not in built]
    for start in range(0, len(missing), MAX_ORDERS):
        orders = tuple(missing[start : start + MAX_ORDERS])
        reply = compile_request(members.model_copy(update={"orders": orders}))
        for order, outcome in zip(orders, reply.outcomes, strict=True):
            if outcome.failure:
                return reply.model_copy(update={"outcomes": (outcome,)})
            built[order.target] = outcome
    linking = Linking(link=errand.link, toolchain=errand.parts[0]["toolchain"], built=built)
    return compile_request(Request(source=members.source, linking=linking))


def _read(store: Store, key: str) -> Outcome | None:
    try:
        entry = Entry.from_record(store.get(entry_name(key)) or b"")
    except BadRecord:
        return None
    artifacts = {name: store.get(blob_name(digest)) or b"" for name, digest in entry.artifacts.items()}
    is_whole = entry.key == key and entry.artifacts == {name: digest_of(data) for name, data in artifacts.items()}
    return Outcome(artifacts=artifacts, metadata=entry.metadata) if is_whole else None
