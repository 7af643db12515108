"""The transport of `--fallback local`. It fails quickly when the server does, so that the caller can build locally."""

import concurrent.futures
import functools
import threading
from collections.abc import Callable
from typing import Any

import httpx

from farm.client.transport import TransientError, Transport

# While a POST or a PUT is unanswered, the server's health is checked at this interval.
_PROBE_SECONDS = 1


class FailFastTransport(Transport):
    """A `Transport` that retries a request for only `seconds`, and remembers one whose retries have run out.

    From then on, `request` and `ask` raise that error at once. `stream` sends regardless. As in `Transport`, a server
    that has never answered is retried for at most 2 seconds.

    A POST or a PUT keeps `Transport`'s time-out of 120 seconds, and is abandoned sooner if a health check fails
    meanwhile. Any other request times out after `seconds`.
    """

    def __init__(self, url: str, token: str | None, seconds: float) -> None:
        super().__init__(url, token, retry_seconds=seconds)
        self._timeout_seconds = seconds
        self._lasting_error: str | None = None

    def request(self, method: str, path: str, allow: int | None = None, **content: Any) -> httpx.Response:
        if self._lasting_error:
            raise TransientError(self._lasting_error)
        send = functools.partial(super().request, method, path, allow, **content)
        try:
            return self._send_while_healthy(send) if method in ("POST", "PUT") else send(timeout=self._timeout_seconds)
        except TransientError as error:
            self._lasting_error = str(error)
            raise

    def check_health(self) -> None:
        """Raise `FarmUnavailable` unless the server answers, and can use its index."""
        self.request("GET", "/healthz", params={"part": "index"})

    def _send_while_healthy(self, send: Callable[[], httpx.Response]) -> httpx.Response:
        """Send a request from a thread, and check the server's health until it is answered.

        A large submission may rightly take minutes, so only small requests can show that the server has hung.
        """
        answer: concurrent.futures.Future[httpx.Response] = concurrent.futures.Future()

        def run() -> None:
            try:
                answer.set_result(send())
            except Exception as error:
                answer.set_exception(error)

        # Unlike an executor's thread, this one does not hold up the process's exit once it is abandoned.
        threading.Thread(target=run, name="kernel-farm-request", daemon=True).start()
        while not concurrent.futures.wait([answer], _PROBE_SECONDS).done:
            self.check_health()
        return answer.result()
