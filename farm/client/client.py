"""`farm.Client`, which has a method for each REST route that submits, follows or looks up work."""

import base64
import contextlib
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self
from urllib.parse import quote

from pydantic import BaseModel

from cache.keys import digest_of
from farm.client.transport import Answer, TransientError, Transport
from farm.client.weight_uploads import InMemory, upload_weights
from farm.errors import ArtifactError, UsageError
from farm.frontends.languages.kernels import kernels_by_keywords, language_of
from farm.frontends.source_files import load_bytes, load_file
from farm.spec.kernels import Kernel, WeightBytes, check_source_size, parse_options, resolve_targets
from farm.spec.projects import NO_PROJECT, check_project
from farm.spec.status import (
    PAGE_SIZE,
    CacheEntry,
    Explanation,
    JobList,
    JobState,
    JobStatus,
    JobSummary,
    Lookup,
    WorkerList,
    WorkerStatus,
)
from workers.spec.links import Interface
from workers.spec.options import UNKEYED, Options

_log = logging.getLogger(__name__)
# A source within both limits goes in the request's body. Any other is uploaded first, unless the server has it.
_INLINE_BYTES, _INLINE_TOTAL_BYTES = 64 * 2**10, 16 * 2**20
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.01, 0.2


class KernelRequest(NamedTuple):
    """A kernel as a request describes it, with one set of options for all of its targets."""

    name: str
    source: bytes
    options: Options
    targets: Sequence[str]
    weights: Mapping[str, WeightBytes] = {}


class _Accepted(BaseModel):
    id: str
    priority: int


class Client:
    def __init__(
        self, url: str, token: str | None = None, *, retry_seconds: float = 120, project: str = NO_PROJECT
    ) -> None:
        """Prepare to talk to the server at `url`. Nothing is contacted yet.

        A request that meets an outage or a full queue is tried again for `retry_seconds`, or for at most 2 seconds if
        the server has not yet answered this client. It then raises `FarmUnavailable`. Misses are explained by the
        earlier builds of `project`.
        """
        self._project_query = {"project": check_project(project)} if project else {}
        self._transport = Transport(url, token, retry_seconds)

    def submit(
        self,
        kernels: Iterable[Mapping[str, Any]],
        targets: str | Iterable[str] = (),
        *,
        priority: int = 0,
        idempotency_key: str | None = None,
    ) -> str:
        """Start a job, and return its id.

        Each kernel has a `name` and a `source`, and perhaps `options`, `targets` and `weights`. The source and the
        weights are as for `farm.compile`, except that JAX's objects must be serialized.
        """
        return self._submit(_kernel_requests(kernels, targets), priority, idempotency_key)

    def submit_links(
        self,
        kernels: Iterable[Mapping[str, Any]],
        targets: str | Iterable[str] = (),
        *,
        interface: Interface = "farm",
        priority: int = 0,
        idempotency_key: str | None = None,
    ) -> str:
        """Start a job as `submit` does, but with one result for each kernel: its targets, linked."""
        return self._submit(_kernel_requests(kernels, targets), priority, idempotency_key, interface)

    def job(self, job: str) -> JobStatus:
        """Return the job as it stands, with all of its results."""
        status = self._page(job, 0, PAGE_SIZE)
        while status.next_offset is not None:
            page = self._page(status.id, status.next_offset, PAGE_SIZE)
            status.results += page.results
            status.next_offset = page.next_offset
        return status

    def wait(self, job: str, on_progress: Callable[[JobStatus], None] = lambda status: None) -> JobStatus:
        """Return the job once it has finished, however long that takes and even if it has failed.

        Meanwhile `on_progress` gets a status that has the job's counts, but no results.
        """
        pause = _FIRST_POLL_SECONDS
        while not (status := self._page(job, 0, 0)).is_finished:
            on_progress(status)
            time.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_POLL_SECONDS)
        return self.job(job)

    def events(self, job: str) -> Iterator[JobSummary]:
        """Yield the job's counts as they change, up to and including its end."""
        while True:
            # This waits for a server that is restarting, and raises if it stays away.
            self._page(job, 0, 0)
            with (
                contextlib.suppress(TransientError),
                self._transport.stream("GET", f"{_path_of(job)}/events") as response,
            ):
                for line in response.iter_lines():
                    if line.startswith("data:"):
                        yield (summary := self._transport.parse(JobSummary, line.removeprefix("data:")))
                        if summary.is_finished:
                            return
            time.sleep(_LONGEST_POLL_SECONDS)

    def jobs(
        self, *, state: JobState | None = None, submitter: str | None = None, limit: int = 100
    ) -> list[JobSummary]:
        """List jobs without their results, newest first."""
        summaries: list[JobSummary] = []
        filters = {name: value for name, value in (("state", state), ("submitter", submitter)) if value}
        while len(summaries) < limit:
            page = self._transport.ask(
                JobList, "GET", "/v1/jobs", params={**filters, "limit": min(limit - len(summaries), PAGE_SIZE)}
            )
            summaries += page.jobs
            if not page.next_before:
                break
            filters["before"] = page.next_before
        return summaries

    def cancel(self, job: str) -> JobSummary:
        """Cancel a job's unfinished shards. A job that has finished is left as it is."""
        return self._transport.ask(JobSummary, "DELETE", _path_of(job))

    def lookup(self, kernels: Iterable[Mapping[str, Any]], targets: str | Iterable[str] = ()) -> Lookup:
        """Say what `submit` would find in the cache, and compile nothing."""
        return self._ask_about(Lookup, "lookup", _kernel_requests(kernels, targets))

    def explain(self, kernels: Iterable[Mapping[str, Any]], targets: str | Iterable[str] = ()) -> Explanation:
        """Do a lookup in which each miss has its `causes`."""
        return self._ask_about(Explanation, "explain", _kernel_requests(kernels, targets))

    def lookup_keys(self, keys: Iterable[str]) -> Lookup:
        return self._transport.ask(Lookup, "POST", "/v1/cache/lookup", json={"keys": list(keys)})

    def entry(self, key: str) -> CacheEntry | None:
        response = self._transport.request("GET", f"/v1/cache/{quote(key, safe='')}", allow=404)
        return None if response.status_code == 404 else self._transport.parse(CacheEntry, response.content)

    def blob(self, digest: str) -> bytes:
        """Download an artifact, and check it against its digest."""
        response = self._transport.request("GET", f"/v1/blobs/{quote(digest, safe='')}", allow=404)
        if response.status_code == 404 or digest_of(response.content) != digest:
            raise ArtifactError(f"the blob {digest} is missing or damaged on {self._transport.name}")
        return response.content

    def workers(self) -> list[WorkerStatus]:
        return self._transport.ask(WorkerList, "GET", "/v1/workers").workers

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _submit(
        self,
        kernels: Iterable[KernelRequest],
        priority: int,
        idempotency_key: str | None = None,
        link: Interface | None = None,
    ) -> str:
        """Start a job and return its id. With `link`, the job links each kernel for that interface."""
        if idempotency_key and not (idempotency_key.isascii() and idempotency_key.isprintable()):
            raise UsageError("an idempotency key is printable ASCII")
        kernels, described, inlined_bytes = list(kernels), [], 0
        upload_weights(self._transport, {digest: each for kernel in kernels for digest, each in kernel.weights.items()})
        # The variants of one file share its source, which is uploaded once.
        uploaded: dict[bytes, str] = {}
        for kernel in kernels:
            is_inlined = len(kernel.source) <= _INLINE_BYTES and inlined_bytes < _INLINE_TOTAL_BYTES
            inlined_bytes += len(kernel.source) if is_inlined else 0
            if not is_inlined and kernel.source not in uploaded:
                uploaded[kernel.source] = self._upload(kernel)
            described.append(_describe(kernel, uploaded.get(kernel.source)))
        # With a key, a submission whose answer was lost can be sent again.
        headers = {"Idempotency-Key": idempotency_key or uuid.uuid4().hex}
        body = {"kernels": described, "priority": priority, **({"interface": link} if link else {})}
        accepted = self._transport.ask(
            _Accepted,
            "POST",
            "/v1/links" if link else "/v1/jobs",
            json=body,
            headers=headers,
            params=self._project_query,
        )
        if accepted.priority != priority:
            _log.warning("The job runs at priority %s: a higher one takes the scope 'priority'.", accepted.priority)
        return accepted.id

    def _ask_about(
        self, shape: type[Answer], route: str, kernels: Iterable[KernelRequest], **query: bool | str
    ) -> Answer:
        """Post kernels to a lookup route. Every source goes in the body, since a reader's token cannot upload."""
        body = {"kernels": [_describe(kernel, None) for kernel in kernels]}
        return self._transport.ask(shape, "POST", f"/v1/cache/{route}", json=body, params=query | self._project_query)

    def _upload(self, kernel: KernelRequest) -> str:
        """Send a kernel's source unless the server has it, and return its digest."""
        check_source_size(len(kernel.source), kernel.name)
        path = f"/v1/blobs/{(digest := digest_of(kernel.source))}"
        if self._transport.request("HEAD", path, allow=404).status_code == 404:
            self._transport.request("PUT", path, content=kernel.source)
        return digest

    def _page(self, job: str, offset: int, limit: int) -> JobStatus:
        """Fetch a job with one page of its results. A `limit` of 0 asks for the counts alone."""
        return self._transport.ask(JobStatus, "GET", _path_of(job), params={"offset": offset, "limit": limit})


def _path_of(job: str) -> str:
    if not job.isalnum():
        raise UsageError(f"there is no job {job[:80]!a}")
    return f"/v1/jobs/{quote(job)}"


def requests_for(kernels: Sequence[Kernel]) -> Iterator[KernelRequest]:
    """Split each kernel into one request for each distinct set of options."""
    for kernel in kernels:
        blobs = {**kernel.weights, **{digest: InMemory(data) for digest, data in kernel.files.items()}}
        by_options: dict[Options, list[str]] = {}
        for target, options in kernel.shards.items():
            by_options.setdefault(options, []).append(target)
        yield from (
            KernelRequest(kernel.name, kernel.source, options, targets, blobs)
            for options, targets in by_options.items()
        )


def _kernel_requests(kernels: Iterable[Mapping[str, Any]], targets: str | Iterable[str]) -> Iterator[KernelRequest]:
    """Check the dictionaries that a user gave. `targets` is for kernels that have none of their own."""
    default_targets = resolve_targets(targets)
    required, optional = {"name", "source"}, {"options", "targets", "weights"}
    for kernel in kernels:
        if not required <= kernel.keys() <= required | optional:
            wanted = "a name, a source, and perhaps options, targets and weights"
            raise UsageError(f"a kernel has {wanted}, not {list(kernel)}")
        kernel_targets = resolve_targets(kernel.get("targets", ())) or default_targets
        given, weights, keywords = kernel["source"], kernel.get("weights"), kernel.get("options", {})
        # JAX serializes an export to a bytearray, which cannot be a key.
        given = bytes(given) if isinstance(given, bytearray) else given
        path = Path(given) if isinstance(given, os.PathLike) else None
        if language := language_of(path, keywords.get("language")):
            yield from requests_for(
                kernels_by_keywords(language, path or given, kernel_targets, keywords, kernel["name"])
            )
            continue
        options = parse_options(keywords)
        if path:
            source = load_file(path, weights)
        else:
            source = load_bytes(given.encode() if isinstance(given, str) else given, kernel["name"], weights)
        yield KernelRequest(kernel["name"], source.contents, options, kernel_targets, source.weights)


def _describe(kernel: KernelRequest, uploaded_as: str | None) -> dict[str, Any]:
    """Make a kernel's JSON, with its source inline or as the digest under which it was uploaded."""
    check_source_size(len(kernel.source), kernel.name)
    if uploaded_as:
        given = {"source_digest": uploaded_as}
    elif kernel.source.isascii():
        given = {"source": kernel.source.decode()}
    else:
        given = {"source_base64": base64.b64encode(kernel.source).decode()}
    options = kernel.options.model_dump(mode="json", exclude_defaults=True, exclude=set(UNKEYED))
    if kernel.options.language:
        options["language"]["name"] = kernel.options.language_name
    return {"name": kernel.name, **given, "options": options, "targets": list(kernel.targets)}
