"""Group commit: uploads that end together share one write to the store, one transaction and one flush."""

import functools
from collections.abc import Callable, Mapping

from cache.blob_service.threads import Batcher
from cache.entries import Cache
from cache.errors import BeingEvicted, CacheError, Outage
from cache.namespaces import Body, Namespace
from cache.stores.store import blob_name

# A bucket takes long to answer, so several batches are under way at once. A folder is quickest with one.
_REMOTE_LANES = 4
# Much of a folder's cost is for each batch, so one large batch is worth this wait, compared with two that alternate.
_LINGER_SECONDS = 0.003


class Commits:
    """Stores bodies under their names in a namespace, or with no namespace, as bare blobs under their digests."""

    def __init__(self, cache: Cache, namespace: Callable[[str], Namespace]) -> None:
        self._cache = cache
        self._namespace = namespace
        self._batcher = functools.cache(self._new_batcher)

    async def in_a_batch(self, namespace: str | None, bodies: Mapping[str, Body]) -> None:
        if error := await self._batcher(namespace).submit(bodies):
            raise error

    def alone(self, namespace: str | None, bodies: Mapping[str, Body]) -> None:
        """Store bodies from this thread, as a large one must be, since it would hold up a batch."""
        if namespace:
            self._namespace(namespace).put_many(bodies)
        # A job that has been accepted cannot make its sources and weights again, so these must survive a power cut.
        elif new := self._cache.add_digested({blob.digest: (data, blob.size) for blob, data in bodies.values()}):
            self._cache.store.flush([blob_name(digest) for digest in new])

    def _new_batcher(self, namespace: str | None) -> Batcher[Mapping[str, Body], CacheError | None]:
        store = functools.partial(self._store_batch, namespace)
        if self._cache.store.is_remote:
            return Batcher(store, _REMOTE_LANES)
        return Batcher(store, 1, linger_seconds=_LINGER_SECONDS)

    def _store_batch(self, namespace: str | None, requests: list[Mapping[str, Body]]) -> list[CacheError | None]:
        """Return each request's error, if it has one. One that cannot be stored does not fail the others."""
        bodies = {name: body for request in requests for name, body in request.items()}
        try:
            self.alone(namespace, bodies)
        except BeingEvicted as error:
            stored = self._stored(namespace, bodies)
            return [None if request.keys() <= stored else error for request in requests]
        except CacheError as error:
            # An outage is no request's own fault, and each would take long to meet it again.
            if isinstance(error, Outage) or len(requests) == 1:
                return [error] * len(requests)
            return [self._store_batch(namespace, [request])[0] for request in requests]
        return [None] * len(requests)

    def _stored(self, namespace: str | None, bodies: Mapping[str, Body]) -> set[str]:
        """Return the names that hold their bodies after a write that ended early, and make bare blobs durable."""
        if namespace:
            return {name for name, blob in self._namespace(namespace).find(bodies).items() if blob == bodies[name].blob}
        digests = set(self._cache.blob_sizes(bodies))
        self._cache.store.flush([blob_name(digest) for digest in digests])
        return digests
