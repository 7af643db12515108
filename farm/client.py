"""The client of a farm's REST interface."""

import contextlib
import ipaddress
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import TracebackType
from typing import Any, Self
from urllib.parse import quote

import httpx
from pydantic import ValidationError

from cache.keys import digest_of
from farm.errors import ArtifactError, FarmUnavailable, UsageError
from farm.kernels import Kernel, check_source_size, parse_options, resolve_targets
from farm.status import PAGE_SIZE, JobStatus
from workers.options import UNKEYED, Options

# Larger sources, and those past this total, go ahead as blobs, which a server that has them does not need again.
_INLINE_BYTES, _INLINE_TOTAL_BYTES = 64 * 2**10, 16 * 2**20
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.01, 0.2


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


class Client:
    def __init__(self, url: str, token: str | None = None) -> None:
        url = url.strip()
        try:
            base = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL as error:
            raise UsageError(f"the server's URL cannot be read: {error}") from None
        if base.scheme not in ("http", "https") or not base.host:
            raise UsageError("the server's URL must look like http://HOST:PORT")
        if token and not (token.isascii() and token.strip().isprintable()):
            raise UsageError("the token holds characters that no token has")
        self._name = str(base.copy_with(userinfo=b""))
        self._http = httpx.Client(
            base_url=base,
            headers={"Authorization": f"Bearer {token.strip()}"} if token else {},
            timeout=httpx.Timeout(120, connect=10),
            # A proxy named in the environment is for other hosts.
            trust_env=not is_loopback(base.host),
            # Loading the certificates takes longer than a warm build.
            verify=base.scheme == "https",
        )

    def submit(self, kernels: Iterable[Mapping[str, Any]], targets: str | Iterable[str] = ()) -> str:
        """Start a job, and give its id. Each kernel has a `name`, a `source`, and perhaps `options` and `targets`."""
        common = resolve_targets(targets)
        return self._submit(
            (
                kernel["name"],
                kernel["source"].encode() if isinstance(kernel["source"], str) else kernel["source"],
                parse_options(kernel.get("options", {})),
                resolve_targets(kernel.get("targets", ())) or common,
            )
            for kernel in kernels
        )

    def job(self, job: str) -> JobStatus:
        """The job as it stands, with all of its results."""
        status = self._page(job, 0, PAGE_SIZE)
        while status.next_offset is not None:
            page = self._page(job, status.next_offset, PAGE_SIZE)
            status.results += page.results
            status.next_offset = page.next_offset
        return status

    def wait(self, job: str, on_progress: Callable[[JobStatus], None] = lambda status: None) -> JobStatus:
        """The job once it has finished. `on_progress` gets its counts meanwhile."""
        pause = _FIRST_POLL_SECONDS
        while not (status := self._page(job, 0, 0)).is_finished:
            on_progress(status)
            time.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_POLL_SECONDS)
        return self.job(job)

    def blob(self, digest: str) -> bytes:
        """An artifact, checked against its digest."""
        response = self._request("GET", f"/v1/blobs/{quote(digest, safe='')}", allow=404)
        if response.status_code == 404 or digest_of(response.content) != digest:
            raise ArtifactError(f"the blob {digest} is missing or damaged on {self._name}")
        return response.content

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _submit(self, kernels: Iterable[tuple[str, bytes, Options, Sequence[str]]]) -> str:
        described, inlined = [], 0
        for name, source, options, targets in kernels:
            check_source_size(len(source), name)
            if source.isascii() and len(source) <= _INLINE_BYTES and inlined < _INLINE_TOTAL_BYTES:
                given = {"source": source.decode()}
                inlined += len(source)
            else:
                given = {"source_digest": self._upload(source)}
            values = options.model_dump(mode="json", exclude_defaults=True, exclude=set(UNKEYED))
            described.append({"name": name, **given, "options": values, "targets": list(targets)})
        response = self._request("POST", "/v1/jobs", json={"kernels": described})
        try:
            return str(response.json()["id"])
        except (ValueError, KeyError, TypeError):
            raise self._not_a_farm() from None

    def _upload(self, source: bytes) -> str:
        path = f"/v1/blobs/{digest_of(source)}"
        if self._request("HEAD", path, allow=404).status_code == 404:
            self._request("PUT", path, content=source)
        return digest_of(source)

    def _page(self, job: str, offset: int, limit: int) -> JobStatus:
        response = self._request("GET", f"/v1/jobs/{quote(job, safe='')}", params={"offset": offset, "limit": limit})
        try:
            return JobStatus.model_validate_json(response.content)
        except ValidationError:
            raise self._not_a_farm() from None

    def _not_a_farm(self, status: int = 200) -> FarmUnavailable:
        return FarmUnavailable(f"{self._name} did not answer as a farm does (HTTP {status})")

    def _request(self, method: str, path: str, allow: int | None = None, **content: Any) -> httpx.Response:
        try:
            response = self._http.request(method, path, **content)
        except httpx.HTTPError as error:
            raise FarmUnavailable(f"cannot reach the farm at {self._name}: {error}") from None
        if response.is_success or response.status_code == allow:
            return response
        if response.headers.get("content-type") != "application/problem+json" or method == "HEAD":
            raise self._not_a_farm(response.status_code)
        raise (UsageError if response.is_client_error else FarmUnavailable)(response.json()["detail"])


class RemoteFarm(Client):
    """A server, as a build uses it."""

    def build(self, kernels: Sequence[Kernel], on_progress: Callable[[JobStatus], None]) -> JobStatus:
        described = []
        for kernel in kernels:
            by_options: dict[Options, list[str]] = {}
            for target, options in kernel.shards.items():
                by_options.setdefault(options, []).append(target)
            described += [(kernel.name, kernel.source, options, targets) for options, targets in by_options.items()]
        return self.wait(self._submit(described), on_progress)
