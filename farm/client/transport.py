"""HTTP to a server: sends the token, retries transient failures, and turns error responses into our exceptions."""

import contextlib
import ipaddress
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any, TypeVar

import httpx
import tenacity
from pydantic import TypeAdapter, ValidationError

from farm.errors import AccessDenied, FarmError, FarmUnavailable, UsageError

Answer = TypeVar("Answer")
# In other tools' caches a name does not give away its contents, so this header carries the body's SHA-256.
CHECKSUM_HEADER = "X-Checksum-Sha256"
# A server that has never answered is more likely mistyped than restarting.
_FIRST_CONTACT_SECONDS = 2
_TRANSIENT_STATUSES = (429, 502, 503, 504)
_BACK_OFF = tenacity.wait_random_exponential(multiplier=0.2, max=5)


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


class TransientError(FarmUnavailable):
    """A failure that is worth another try, after `pause` seconds if the retry budget lasts that long."""

    def __init__(self, message: str, retry_after: str = "") -> None:
        super().__init__(message)
        self.pause = int(retry_after) if retry_after.isdecimal() else 0


class Transport:
    def __init__(self, url: str, token: str | None, retry_seconds: float, timeout: float = 120) -> None:
        """Check the URL and the token, and contact nothing yet.

        No retry starts later than `retry_seconds` after a request's first attempt, or `_FIRST_CONTACT_SECONDS` if the
        server has never answered. `timeout` bounds each silence within an attempt, so a request can outlast both.
        """
        url = url.strip()
        try:
            base = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL:
            raise UsageError("the server's URL cannot be read: it must look like http://HOST:PORT") from None
        if base.scheme not in ("http", "https") or not base.host:
            raise UsageError("the server's URL must look like http://HOST:PORT")
        if token and not (token.isascii() and token.strip().isprintable()):
            raise UsageError("the token holds characters that no token has")
        # This is the URL for messages, without any password.
        self.name = str(base.copy_with(userinfo=b""))
        self._retry_seconds = retry_seconds
        self._has_answered = False
        self._http = httpx.Client(
            base_url=base,
            headers={"Authorization": f"Bearer {token.strip()}"} if token and token.strip() else {},
            timeout=httpx.Timeout(timeout, connect=min(timeout, 10)),
            # A proxy named in the environment is for other hosts.
            trust_env=not is_loopback(base.host),
            # Certificates are loaded only for HTTPS, since that takes longer than a warm build.
            verify=base.scheme == "https",
        )

    def request(self, method: str, path: str, allow: int | None = None, **content: Any) -> httpx.Response:
        """Send a request with retries, so it must do no harm if it arrives twice.

        A status other than a success or `allow` raises. `content` holds httpx's keywords, such as `json` or `timeout`.
        With `is_long=True`, the time for retries starts at the first failure, since one attempt may outlast it.
        """
        is_long = content.pop("is_long", False)

        def attempt() -> httpx.Response:
            with self.stream(method, path, allow, **content) as response:
                response.read()
                return response

        if is_long:
            with contextlib.suppress(TransientError):
                return attempt()
        return self.retrying()(attempt)

    def ask(self, shape: type[Answer], method: str, path: str, **content: Any) -> Answer:
        """Send a request, and parse its JSON answer as a `shape`."""
        return self.parse(shape, self.request(method, path, **content).content)

    def parse(self, shape: type[Answer], text: bytes | str) -> Answer:
        try:
            return TypeAdapter(shape).validate_json(text)
        except ValidationError:
            raise FarmUnavailable(self._not_a_farm(200)) from None

    @contextlib.contextmanager
    def stream(self, method: str, path: str, allow: int | None = None, **content: Any) -> Iterator[httpx.Response]:
        """Send a request once, and yield the response before its body is read."""
        try:
            with self._http.stream(method, path, **content) as response:
                self._has_answered = True
                if not response.is_success and response.status_code != allow:
                    raise self._error_of(response)
                yield response
        except httpx.HTTPError as error:
            raise TransientError(f"cannot reach the farm at {self.name}: {error}") from None

    def retrying(self) -> tenacity.Retrying:
        """Make the retry policy: exponential back-off on `TransientError`, until the time is up."""

        def pause(state: tenacity.RetryCallState) -> float:
            error = state.outcome and state.outcome.exception()
            return min(getattr(error, "pause", 0) + _BACK_OFF(state), max(time_left(state), 0))

        def time_left(state: tenacity.RetryCallState) -> float:
            patience = self._retry_seconds if self._has_answered else min(self._retry_seconds, _FIRST_CONTACT_SECONDS)
            return state.start_time + patience - time.monotonic()

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(TransientError),
            wait=pause,
            stop=lambda state: time_left(state) <= 0,
            reraise=True,
        )

    def close(self) -> None:
        self._http.close()

    def _error_of(self, response: httpx.Response) -> FarmError:
        status, detail = response.status_code, None
        if response.headers.get("content-type") == "application/problem+json":
            response.read()
            with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
                detail = str(response.json()["detail"])
        if status in _TRANSIENT_STATUSES:
            return TransientError(detail or self._not_a_farm(status), response.headers.get("retry-after", ""))
        if status == 403 and detail and self._http.base_url.path != "/":
            # Scopes go by path and are checked before routing, so a wrong path reads as a missing scope.
            detail = f"{detail.rstrip('.')}. If that is unexpected, {self.name} may need to end at the port."
        if status in (401, 403):
            return AccessDenied(detail or f"{self.name} refused the request (HTTP {status}): check FARM_TOKEN")
        # The router's own refusal has just the status's phrase, whereas a route says what it did not find.
        if status in (404, 405) and detail == HTTPStatus(status).phrase:
            route = f"{response.request.method} {response.request.url.path}"
            return UsageError(f"the farm has no route {route}: {self.name} may need to end at the port")
        if detail and response.is_client_error:
            return UsageError(detail)
        return FarmUnavailable(detail or self._not_a_farm(status))

    def _not_a_farm(self, status: int) -> str:
        return f"{self.name} did not answer as a farm does (HTTP {status})"
