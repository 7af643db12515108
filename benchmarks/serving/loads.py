"""Loads a server with wrk, and returns its rate and its latency."""

import hashlib
import os
import random
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tests.support.services import find_program

BLOB_BYTES = 5000
CONNECTIONS, SECONDS, ROUNDS = 32, 3, 3
# No server gets through more PUTs than this in a second, so that no body is sent twice.
_MAX_PUT_RATE = 50_000
_SCRIPT = """
local requests, last = {}, 0
function init() for path in io.lines("PATHS") do table.insert(requests, PREPARED) end end
function request() last = last % #requests + 1; return REQUEST end
function done(total, latency)
    local errors = total.errors.status + total.errors.read + total.errors.connect + total.errors.timeout
    print(total.requests / total.duration * 1e6, latency:percentile(99) / 1e3, errors)
end
"""

# This gives the path of the blob with a digest.
PathOf = Callable[[str], str]


class Load(NamedTuple):
    rate: float
    p99_ms: float

    def __str__(self) -> str:
        return f"{self.rate:,.0f}/s, p99 {self.p99_ms:.2f} ms"


class Target(NamedTuple):
    url: str
    token: str
    path_of: PathOf

    def get(self, digests: Sequence[str], connections: int = CONNECTIONS, seconds: int = SECONDS) -> Load:
        """Fetch the blobs over and over, in a random order."""
        paths = [self.path_of(digest) for digest in random.sample(digests, len(digests))]
        return self._run(paths, 'wrk.format("GET", path)', "requests[last]", connections, seconds)

    def put(self, seconds: int = SECONDS) -> Load:
        """Upload blobs that the server has never seen. They differ in their last bytes."""
        start = os.urandom(BLOB_BYTES // 2 - 5).hex()
        hasher, paths = hashlib.sha256(start.encode()), []
        for number in range(1, _MAX_PUT_RATE * seconds + 1):
            (whole := hasher.copy()).update(b"%010d" % number)
            paths.append(self.path_of(whole.hexdigest()))
        request = f'wrk.format("PUT", requests[last], nil, "{start}" .. string.format("%010d", last))'
        load = self._run(paths, "path", request, CONNECTIONS, seconds)
        assert load.rate < _MAX_PUT_RATE
        return load

    def _run(self, paths: list[str], prepared: str, request: str, connections: int, seconds: int) -> Load:
        with tempfile.NamedTemporaryFile("w", suffix=".lua") as script, tempfile.NamedTemporaryFile("w") as listing:
            print(*paths, sep="\n", file=listing, flush=True)
            text = _SCRIPT.replace("PATHS", listing.name).replace("PREPARED", prepared).replace("REQUEST", request)
            print(text, file=script, flush=True)
            options = ["-t1", f"-c{connections}", f"-d{seconds}", "-H", f"Authorization: Bearer {self.token}"]
            command = [find_program("wrk"), *options, "--timeout", "30", "-s", script.name, self.url]
            said = subprocess.check_output(command, text=True)
        rate, p99, errors = map(float, said.splitlines()[-1].split())
        assert not errors, said
        return Load(rate, p99)


def in_turns(label: str, targets: Mapping[str, Target], load: Callable[[Target], Load]) -> dict[str, Load]:
    """Load the targets alternately, so that all see the same machine. Print and return the medians over the rounds."""
    rounds = [{name: load(target) for name, target in targets.items()} for _ in range(ROUNDS)]
    loads = {
        name: Load(*map(statistics.median, zip(*(each[name] for each in rounds), strict=True))) for name in targets
    }
    print(f"{label}: {'; '.join(f'{name} {each}' for name, each in loads.items())}", flush=True)
    return loads
