"""The transport of `--fallback local`, which would rather do without a server than wait for it."""

import concurrent.futures
import functools
import threading
from collections.abc import Callable
from typing import Any

import httpx

from farm.client.transport import TransientError, Transport

# A request that takes longer than this is watched through the health check.
_PROBE_SECONDS = 1


class FailFastTransport(Transport):
    """A transport that gives up for good on a server that has been silent or away for `seconds`."""

    def __init__(self, url: str, token: str | None, seconds: float) -> None:
        super().__init__(url, token, retry_seconds=seconds)
        self._seconds = seconds
        self._failure: str | None = None

    def request(self, method: str, path: str, allow: int | None = None, **content: Any) -> httpx.Response:
        if self._failure:
            raise TransientError(self._failure)
        send = functools.partial(super().request, method, path, allow, **content)
        try:
            return self._watched(send) if method in ("POST", "PUT") else send(timeout=self._seconds)
        except TransientError as error:
            self._failure = str(error)
            raise

    def check_health(self) -> None:
        self.request("GET", "/healthz", params={"part": "index"})

    def _watched(self, send: Callable[[], httpx.Response]) -> httpx.Response:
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
