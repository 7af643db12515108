"""Reads /healthz, the dashboard and the job all through a campaign, and holds what they say against the facts."""

import contextlib
import re
import threading
import time
from collections import Counter
from dataclasses import dataclass

import httpx
import psutil

from tests.support.server import is_alive

# The docs promise about 15 s. These leave room for a busy machine, and count only time in which the server answers.
NOTICE_SECONDS = 40
RECOVERY_SECONDS = 120
_ANSWER_SECONDS = 30
_PAUSE_SECONDS = 0.5
_READY_WORKER = re.compile(r'</span>:(\d+)</span>.*</th>\s*<td data-label="State"><span class="badge (?:idle|busy)"')
_COUNTS = re.compile(r"<strong>[^<]*?([\d,]+) to go\s*</strong>")
# What has to work for a part to work.
_DEPENDS_ON = {"index": {"index"}, "store": {"store"}, "workers": {"workers", "store"}}


@dataclass(frozen=True)
class Reading:
    asked_at: float
    failing: frozenset[str]


class Witness:
    def __init__(self, site, job, complain):
        self._site = site
        self._job = job
        self._complain = complain
        self._http = httpx.Client(base_url=site.url, trust_env=False, verify=False, timeout=_ANSWER_SECONDS)
        self._disturbances, self._disturbed_at = Counter(), Counter()
        self._changing = threading.Lock()
        self._healthy_at = dict.fromkeys(_DEPENDS_ON, time.monotonic())
        self._ghosts = {}
        self._closing = threading.Event()
        self.readings = Counter()
        self.health = Reading(0, frozenset())
        self.status = None
        self.moved_at = time.monotonic()
        self._threads = [
            threading.Thread(target=self._repeat, args=[each], daemon=True)
            for each in (self._read_health, self._read_workers, self._read_job)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def done(self):
        return self.status["hits"] + self.status["compiled"] + self.status["failed"] if self.status else 0

    @property
    def is_in_model(self):
        return bool(self.status and self.status["kernels_left"])

    @property
    def has_ended(self):
        return bool(self.status and self.status["finished_at"])

    @contextlib.contextmanager
    def disturbing(self, part):
        """Meanwhile, and for a while after, /healthz may rightly say that this part fails."""
        with self._changing:
            self._disturbances[part] += 1
        try:
            yield
        finally:
            with self._changing:
                self._disturbances[part] -= 1
                self._disturbed_at[part] = time.monotonic()

    def calm_since(self, *parts):
        if any(self._disturbances[part] for part in parts):
            return time.monotonic()
        # A server that was killed is disturbed until the next one serves.
        serving_since = self._site.serving_since() if "server" in parts else 0
        return max(serving_since, *(self._disturbed_at[part] for part in parts))

    def await_alarm(self, part, is_down=lambda: True):
        """Wait until /healthz says that this part fails, has had its time to, or the farm has mended the part."""
        broken_at = time.monotonic()
        while not (self.health.asked_at > broken_at and part in self.health.failing):
            health, since = self.health, max(broken_at, self.calm_since("server"))
            if not is_down():
                return
            if health.asked_at - since > NOTICE_SECONDS and part not in health.failing:
                self._complain(f"/healthz said that the {part} part was ok {NOTICE_SECONDS} s after it went down")
                return
            # A server that was killed cannot start until this fault ends.
            if time.monotonic() - max(broken_at, health.asked_at) > NOTICE_SECONDS:
                return
            if self._site.server.process.poll() is not None:
                return
            time.sleep(0.1)
        self.readings["alarms"] += 1
        if part != "store":
            self._check_page_in_outage(part)

    def close(self):
        self._closing.set()
        for thread in self._threads:
            thread.join()
        self._http.close()

    def _repeat(self, read):
        while not self._closing.wait(_PAUSE_SECONDS):
            try:
                read()
            except httpx.HTTPError:
                pass
            except Exception as error:
                self._complain(f"an answer could not be read: {error!r}")

    def _get(self, path):
        answer = self._http.get(path)
        if answer.status_code not in (200, 503):
            self._complain(f"{path} answered {answer.status_code}: {answer.text[:200]}")
        return answer

    def _read_health(self):
        asked_at = time.monotonic()
        try:
            answer = self._get("/healthz")
        except httpx.TimeoutException:
            if self.calm_since("server") < asked_at - _ANSWER_SECONDS:
                self._complain(f"/healthz did not answer within {_ANSWER_SECONDS} s")
            raise
        parts = answer.json()["parts"]
        self.health = Reading(asked_at, frozenset(part for part, state in parts.items() if state != "ok"))
        self.readings["/healthz"] += 1
        if answer.is_success == bool(self.health.failing):
            self._complain(f"/healthz answered {answer.status_code} with {parts}")
        for part, causes in _DEPENDS_ON.items():
            if part not in self.health.failing:
                self._healthy_at[part] = asked_at
            elif asked_at - max(self._healthy_at[part], self.calm_since("server", *causes)) > RECOVERY_SECONDS:
                self._complain(f"/healthz goes on saying that the {part} part fails: {parts[part]}")

    def _read_workers(self):
        """No worker that is dead or frozen may go on being shown as idle or busy."""
        asked_at = time.monotonic()
        if not (page := self._get("/workers")).is_success:
            return
        shown = [int(process) for process in _READY_WORKER.findall(page.text)]
        self.readings["worker rows"] += len(shown)
        self._ghosts = {process: self._ghosts.get(process, time.monotonic()) for process in shown if not _runs(process)}
        for process, since in self._ghosts.items():
            if asked_at - max(since, self.calm_since("server")) > NOTICE_SECONDS:
                self._complain(f"the dashboard goes on showing the dead or frozen worker {process} as ready")

    def _read_job(self):
        """The page's count must lie between REST's from before and after it, and no count may go back."""
        path, before = f"/jobs/{self._job}", self.done
        page = self._get(path)
        if not (answer := self._get(f"/v1{path}?limit=0")).is_success:
            return
        self.status = answer.json()
        if self.done < before:
            self._complain(f"the job went back from {before} ended shards to {self.done}")
        if self.done > before:
            self.moved_at = time.monotonic()
        if page.is_success:
            counts = _COUNTS.search(page.text)
            shown = self.status["shards"] - (int(counts[1].replace(",", "")) if counts else 0)
            self.readings["job pages"] += 1
            if not before <= shown <= self.done:
                self._complain(f"the job's page showed {shown} ended shards, when there were {before} to {self.done}")

    def _check_page_in_outage(self, part):
        """A page may also not answer at all, which the dashboard shows as a lost connection."""
        with contextlib.suppress(httpx.HTTPError):
            page = self._http.get("/workers", timeout=1)
            seems_well = page.is_success and (part == "index" or "notice bad" not in page.text)
            # The farm may have mended it since the alarm.
            if seems_well and not self._http.get("/healthz", params={"part": part}).is_success:
                self._complain(f"the dashboard showed nothing wrong while the {part} part was down")


def _runs(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return is_alive(found := psutil.Process(process)) and found.status() != psutil.STATUS_STOPPED
    return False
