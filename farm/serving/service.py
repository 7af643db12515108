"""`Service`: a coordinator with the background threads that drive it, and the operations that a server offers."""

import contextlib
import logging
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from cache.blob_service.service import BlobService
from cache.entries import Cache
from cache.errors import CacheError
from cache.stores.store import blob_name
from farm.coordination.coordinator import STEP_SECONDS, Coordinator
from farm.coordination.job_status import job_status, job_summaries, whole_job_id
from farm.coordination.jobs import Submission
from farm.coordination.keying.canonical_forms import CanonicalForms
from farm.coordination.keying.lookup import look_up
from farm.inspection.miss_causes import explain
from farm.serving.activity import ActivityCounter
from farm.serving.deliveries import DeliveryTracker
from farm.serving.health import Health
from farm.serving.periodic_gc import PeriodicGc
from farm.serving.server_registry import ServerRegistry
from farm.spec.settings import ServerSettings
from farm.spec.shards import ShardSpec
from farm.spec.status import BlobCheck, Explanation, JobStatus, JobSummary, Lookup
from workers.pools.local import LocalPool
from workers.pools.ray.pool import RayPool
from workers.spec.faults import PoolFault
from workers.spec.toolchain import installation_digest

_log = logging.getLogger(__name__)
# A server polls this often, which is how soon it notices a job that another has accepted.
_POLL_SECONDS = 1
_PAUSE_AFTER_ERROR_SECONDS = 1
_STOP_SECONDS = 5


class Service:
    def __init__(
        self, cache: Cache, pool: RayPool, parser: LocalPool, settings: ServerSettings, activity: ActivityCounter
    ) -> None:
        self.cache = cache
        self.blobs = BlobService(cache)
        self.pool = pool
        self.parser = parser
        self.settings = settings
        self.activity = activity
        # Servers with the same tools compute the same keys, so they share a scope. Its column holds 32 characters.
        scope = installation_digest()[:32]
        self._coordinator = Coordinator(cache, pool, parser, scope, settings.max_queued, activity)
        # Lookups have their own threads for parsing, so that they do not queue behind all of a large job's sources.
        self.lookup_forms = CanonicalForms(cache, parser)
        self.jobs = self._coordinator.jobs
        self.registry = ServerRegistry(cache, self.jobs, scope)
        self.health = Health(cache, pool)
        self.deliveries = DeliveryTracker(cache, settings.grace)
        self._periodic_gc = PeriodicGc(cache, settings, activity, self.deliveries)
        self._has_new_shards = threading.Event()
        self.stopping = threading.Event()
        # This counts the unfinished shards, as of the last report.
        self.backlog = 0

    def submit(self, submission: Submission, sources: Mapping[str, bytes]) -> str:
        """Accept a job, and return its id once the job and its sources, given by digest, are safely stored."""
        with self.cache.database.reading() as connection:
            # A repeat or a full queue is found before any source is stored. `create` checks again under the write lock.
            if earlier := self.jobs.admit(connection, submission):
                return earlier
        self.cache.store.flush([blob_name(digest) for digest in self.cache.add_blobs(sources.values())])
        job = self.jobs.create(submission)
        self._has_new_shards.set()
        self.pool.show_backlog(self.backlog + len(submission.specs))
        _log.info(
            "a job was accepted", extra={"job": job, "submitter": submission.submitter, "shards": len(submission.specs)}
        )
        return job

    def status(self, job: str, offset: int = 0, limit: int = 0) -> JobStatus | None:
        """Return a job with a page of its results, or None. `job` is an id or the start of one."""
        whole = whole_job_id(self.cache.database, job)
        status = job_status(self.cache.database, whole, offset, limit) if whole else None
        if status:
            self._add_delay(status)
        return status

    def summaries(self, jobs: Collection[str]) -> list[JobSummary]:
        """Return those of these jobs that exist, from one query."""
        summaries = job_summaries(self.cache.database, jobs)
        for job in summaries:
            self._add_delay(job)
        return summaries

    def _add_delay(self, job: JobSummary) -> None:
        """Give the pool's problem as an unfinished job's delay, if no server of this scope has a usable worker."""
        if not job.is_finished and not self.registry.has_ready_workers:
            job.delay = self.pool.problem or job.delay

    def look_up(
        self, specs: Sequence[ShardSpec], sources: Mapping[str, bytes], with_metadata: bool, check_blobs: BlobCheck
    ) -> Lookup:
        return look_up(self.cache, self.lookup_forms, specs, sources, with_metadata, check_blobs)

    def explain(self, specs: Sequence[ShardSpec], sources: Mapping[str, bytes], project: str) -> Explanation:
        return explain(self.cache, self.lookup_forms, self.parser, specs, sources, project)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Do jobs in the background, whichever server accepted them, and look after the cache."""
        self.registry.report(self.pool.workers)
        dispatcher = self._coordinator.dispatcher
        dispatching = self._repeat("dispatching", lambda: dispatcher.step(STEP_SECONDS))
        reporting = self._repeat("reporting", self._report, _POLL_SECONDS)
        self._repeat("planning", self._plan)
        self._repeat("maintenance", self._periodic_gc.work_if_due, _POLL_SECONDS)
        try:
            yield
        finally:
            self.stopping.set()
            self._has_new_shards.set()
            self._coordinator.forms.close()
            self.lookup_forms.close()
            reporting.join(_STOP_SECONDS)
            dispatching.join(_STOP_SECONDS)
            # If the index is down, the leases expire instead.
            with contextlib.suppress(CacheError):
                # `stop` must not run beside a `step` that is stuck. This server's leases and its row then expire.
                if not dispatching.is_alive():
                    dispatcher.stop()
                    self.registry.leave()
                self.activity.store(self.cache, queued=0)

    def _plan(self) -> None:
        self._has_new_shards.clear()
        if self._coordinator.planner.plan():
            self._coordinator.dispatcher.wake()
        else:
            self._has_new_shards.wait(_POLL_SECONDS)

    def _report(self) -> None:
        """Do what is due each second: renew this server's row, and publish its backlog and its counts."""
        try:
            self.registry.report(self.pool.workers)
        except CacheError as error:
            self.health.write_error = error
            raise
        self.health.write_error = None
        with self.cache.database.reading() as connection:
            self.backlog = self.jobs.backlog(connection)
            # A model is one shard for each target, but its pieces can occupy a whole cluster.
            pieces = self._coordinator.queue.count_pieces(connection)
        self.pool.show_backlog(self.backlog + pieces)
        self.activity.store(self.cache, self.backlog)
        self.deliveries.share()

    def _repeat(self, name: str, step: Callable[[], None], pause: float = 0) -> threading.Thread:
        """Start a thread that calls `step` until the server stops.

        An error is logged once and the step is tried again, since a full disk or an outage may pass.
        """

        def loop() -> None:
            last_error = None
            while not self.stopping.wait(_PAUSE_AFTER_ERROR_SECONDS if last_error else pause):
                try:
                    step()
                    last_error = None
                except Exception as error:
                    if repr(error) != last_error and not self.stopping.is_set():
                        is_foreseen = isinstance(error, CacheError | PoolFault)
                        _log.error("%s is held up", name, extra={"reason": str(error)}, exc_info=not is_foreseen)
                    last_error = repr(error)

        thread = threading.Thread(target=loop, name=name, daemon=True)
        thread.start()
        return thread
