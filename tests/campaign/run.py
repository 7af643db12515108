"""One campaign: submits the build, strikes each fault as the build reaches its place, and checks the outcome."""

import contextlib
import json
import os
import re
import subprocess
import threading
import time
import traceback

import farm
from tests.campaign.faults import NoVictim
from tests.campaign.witness import RECOVERY_SECONDS, Witness
from tests.support import FARM

# The faults are spread over this share of the build, so that those which have to wait still fall within it.
_SPREAD = 0.7
_HANG_SECONDS = 300


class Run:
    def __init__(self, site, workload):
        self.site = site
        self.workload = workload
        self.complaints = []
        self.struck = []
        self._started_at = time.monotonic()
        self._client = farm.Client(site.url)
        self._job = self._client.submit(workload.kernels(), workload.targets)
        self.witness = Witness(site, self._job, self.complain)
        self._striking = []
        self._not_before = {}

    def say(self, text):
        print(
            f"{time.monotonic() - self._started_at:7.1f} s {self.witness.done:6} shards  {text}\n", end="", flush=True
        )

    def complain(self, text):
        if text not in self.complaints:
            self.complaints.append(text)
            self.say(f"WRONG: {text}")

    def note_struck(self, fault):
        self.struck.append(fault)
        self.say(f"fault {fault.number}: {fault}{', during a model' if self.witness.is_in_model else ''}")

    def await_new_results(self):
        """Those that are counted first may have been stored before, so it waits for the count to move twice."""
        for _ in range(2):
            done = self.witness.done
            while self.witness.done == done and not self.witness.has_ended and not self._is_hung():
                time.sleep(0.1)

    def cache_command(self, *arguments):
        """Run `farm cache` straight on the database and the bucket, past the relays."""
        command = [FARM, "cache", *arguments, "--json", "--db", self.site.database, "--store", self.site.store]
        environment = {**os.environ, **self.site.minio.environment, "FARM_HOME": str(self.site.folder / "commands")}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def carry_out(self, faults):
        pending = list(faults)
        while not self.witness.has_ended and not self._is_hung():
            due = self.witness.done / (_SPREAD * self.workload.shards) * len(faults) + 1
            for fault in [each for each in pending if each.number <= due]:
                if self._may_strike(fault):
                    pending.remove(fault)
                    self.site.held.add(fault.victim)
                    self._striking.append(threading.Thread(target=self._strike, args=[fault, pending], daemon=True))
                    self._striking[-1].start()
            time.sleep(0.1)
        if not self.witness.has_ended:
            self.complain(f"the job hangs: no shard has ended for {_HANG_SECONDS} s: {self.witness.status}")
            return
        if len(self.struck) < len(faults):
            self.complain(f"the build ended before {len(faults) - len(self.struck)} of the faults: give it more shards")
        for thread in self._striking:
            thread.join()
        self._check_outcome()
        self.witness.close()

    def _is_hung(self):
        return time.monotonic() - self.witness.moved_at > _HANG_SECONDS

    def _may_strike(self, fault):
        return fault.victim not in self.site.held and self._not_before.get(fault, 0) < time.monotonic()

    def _strike(self, fault, pending):
        try:
            with self.witness.disturbing(fault.kind.part):
                fault.kind.strike(self, fault)
        except NoVictim:
            self._not_before[fault] = time.monotonic() + 1
            pending.append(fault)
        except Exception:
            self.complain(f"fault {fault.number} did not end as it should: {traceback.format_exc()}")
        finally:
            self.site.held.discard(fault.victim)

    def _check_outcome(self):
        self.say("the build has ended")
        calm_at = time.monotonic()
        self._await(
            lambda: self.witness.health.asked_at > calm_at and not self.witness.health.failing, "/healthz fails"
        )
        self._await(lambda: all(job.is_finished for job in self._client.jobs(limit=10_000)), "a client's job hangs")
        for job in self._client.jobs(limit=10_000):
            if job.state != "succeeded":
                errors = {each.error for each in self._client.job(job.id).results if each.error}
                self.complain(f"the job {job.id} {job.state}: {sorted(errors)[:5]}")
        if differing := self.workload.differing_shards(self._client.job(self._job)):
            self.complain(f"{len(differing)} shards differ from the clean build's, such as {differing[:5]}")
        self._check_stored_bytes()
        log = self.site.server_log()
        if re.search("secret[0-9a-f]{16}", log):
            self.complain("the server's log holds a secret")
        if "Traceback" in log:
            self.complain(f"the server's log holds a traceback: {log[log.index('Traceback') :][:3000]}")
        for what in ("/healthz", "worker rows", "job pages"):
            if not self.witness.readings[what]:
                self.complain(f"no {what} could be read, so nothing was checked of them")

    def _check_stored_bytes(self):
        """The digests are the clean build's, so it remains to hash every blob in the bucket."""
        done = self.cache_command("verify")
        if done.returncode or json.loads(done.stdout)["entries"] != self.workload.entries:
            self.complain(f"`farm cache verify` did not find every entry whole: {done.stdout[:500]}{done.stderr}")

    def _await(self, condition, otherwise):
        deadline = time.monotonic() + 2 * RECOVERY_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(farm.FarmUnavailable):
                if condition():
                    return
            time.sleep(0.3)
        self.complain(f"{otherwise}, long after the last fault")
