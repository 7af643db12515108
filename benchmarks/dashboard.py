"""How soon a job's page shows in Chromium, and what open pages cost a build."""

import contextlib
import itertools
import sqlite3
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil
from playwright.sync_api import Browser, Page

from benchmarks import stand_in
from benchmarks.library import EXAMPLE
from benchmarks.measuring import CORES, TARGETS, server, timed_build, verdict
from tests.support import function, scalings
from tests.support.browser import chromium

ROUNDS, BUILDS, WINDOW_SECONDS = 7, 3, 5
SCREEN = {"width": 1440, "height": 900}
# This times a page from the start of the navigation until the document is whole and a frame of it has been drawn.
SHOWN_AFTER = """async () => {
    const [loading] = performance.getEntriesByType("navigation");
    while (!performance.getEntriesByName("first-contentful-paint").length) await new Promise(requestAnimationFrame);
    const [paint] = performance.getEntriesByName("first-contentful-paint");
    return [loading.responseEnd - loading.requestStart, Math.max(await window.drawn, paint.startTime)];
}"""
NOTE_DRAWING = """window.drawn = new Promise((resolve) => addEventListener("DOMContentLoaded", () =>
    requestAnimationFrame(() => setTimeout(() => resolve(performance.now())))))"""


def show(page: Page, url: str) -> tuple[float, float]:
    """Load a page. Return the milliseconds until the server answered, and until the page was drawn."""
    response = page.goto(url)
    assert response and response.ok
    answered, shown = page.evaluate(SHOWN_AFTER)
    return answered, shown


def timed_page(page: Page, label: str, urls: list[str]) -> tuple[float, float]:
    answered, shown = map(statistics.median, zip(*(show(page, url) for url in urls), strict=True))
    print(f"{label}: answered in {answered:.0f} ms, drawn after {shown:.0f} ms", flush=True)
    return answered, shown


def rest_milliseconds(http: httpx.Client, job: str) -> float:
    started, offset = time.perf_counter(), 0
    while offset is not None:
        offset = http.get(f"/v1/jobs/{job}", params={"offset": offset}).json()["next_offset"]
    return 1000 * (time.perf_counter() - started)


def is_running(http: httpx.Client, job: str) -> bool:
    return http.get(f"/v1/jobs/{job}", params={"limit": 0}).json()["finished_at"] is None


def measure_pages(browser: Browser) -> tuple[tuple[float, float], float]:
    """Return `show`'s two times for the library's job, and the total time of the largest job's slowest page."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        server(Path(scratch, "served"), stand_in.COMMAND) as (url, _),
        httpx.Client(base_url=url, timeout=None, trust_env=False) as http,
        contextlib.closing(browser.new_page(viewport=SCREEN)) as page,
    ):
        page.add_init_script(NOTE_DRAWING)
        page.goto(url)
        # Each round has its own job, so that none is served markup that was cached in an earlier round.
        jobs = []
        for _ in range(ROUNDS):
            http.post("/v1/admin/purge", json={"namespaces": ["farm"]}).raise_for_status()
            jobs.append(timed_build(Path(scratch, "unused"), EXAMPLE, "--server", url)[1]["id"])
        timed_page(page, "a page with next to nothing on it", [f"{url}/workers"] * ROUNDS)
        library = timed_page(page, "2,408 shards", [f"{url}/jobs/{job}" for job in jobs])
        assert page.locator(".grid a").count() == 2408
        peer = statistics.median(rest_milliseconds(http, job) for job in jobs)
        print(f"the same job as JSON: {peer:.0f} ms, and the page's answer takes {library[0] / peer:.2f} times that")

        kernels = scalings(range(100_000 // len(TARGETS)))
        for kernel in kernels[::1000]:
            kernel["source"] = "lost"
        job = http.post("/v1/jobs", json={"kernels": kernels, "targets": TARGETS}).json()["id"]
        time.sleep(10)
        large = [timed_page(page, "100,000 shards, building at full speed", [f"{url}/jobs/{job}"] * ROUNDS)]
        assert is_running(http, job)
        page.goto("about:blank")
        while is_running(http, job):
            time.sleep(1)
        for label, paths in {
            "its pages": [f"?page={number}" for number in range(40, 0, -6)],
            "its hits": ["?state=hit"] * ROUNDS,
            "a name": [f"?kernel=k1{number}9" for number in range(ROUNDS)],
            "a shard": [f"/shards/{99_999 - 4 * number}" for number in range(ROUNDS)],
        }.items():
            large.append(timed_page(page, f"100,000 shards, {label}", [f"{url}/jobs/{job}{path}" for path in paths]))
    return library, max(shown for _, shown in large)


def equal_kernels(numbers: range) -> list[dict[str, str]]:
    """Make distinct kernels that each take equally long to compile, about as long as one of TensorFlow's."""
    vector = "tensor<?xf32>"
    lines = [
        f'%c = "chlo.constant_like"(%x0) {{{{value = {{}}.0 : f32}}}} : ({vector}) -> {vector}',
        f"%scaled = stablehlo.multiply %x0, %c : {vector}",
        f"%y0 = stablehlo.tanh %scaled : {vector}",
    ]
    return [
        {"name": f"k{number}", "source": function([vector], [vector], lines[0].format(number), *lines[1:])}
        for number in numbers
    ]


@contextlib.contextmanager
def frozen(processes: list[psutil.Process]) -> Iterator[None]:
    try:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def window() -> tuple[float, float]:
    started = time.time()
    time.sleep(WINDOW_SECONDS)
    return started, time.time()


def measure_cost(browser: Browser) -> list[float]:
    """A build's rate without the pages over its rate with them, for each pair of windows.

    Between whole builds, a machine's speed drifts by more than the bound. So the browser is frozen and thawed in one.
    """
    pairs = []
    with (
        tempfile.TemporaryDirectory() as home,
        server(Path(home)) as (url, _),
        httpx.Client(base_url=url, timeout=None, trust_env=False) as http,
    ):
        pages = [browser.new_page(viewport=SCREEN) for _ in range(5)]
        for build in range(BUILDS):
            body = {"kernels": equal_kernels(range(602 * build, 602 * (build + 1))), "targets": TARGETS}
            job = http.post("/v1/jobs", json=body).json()["id"]
            for page, path in zip(pages, (f"/jobs/{job}", f"/jobs/{job}", "/", "/workers", "/jobs"), strict=True):
                page.goto(url + path)
            # A page that has just loaded asks more often.
            time.sleep(5)
            family = [each for each in psutil.Process().children(recursive=True) if "chrom" in each.name()]
            for is_open_first in itertools.cycle((True, False)):
                watched = window() if is_open_first else None
                with frozen(family):
                    alone = window()
                watched = watched or window()
                if not is_running(http, job):
                    break
                pairs.append((alone, watched))
            pages[0].locator("#state", has_text="succeeded").wait_for()
        with contextlib.closing(sqlite3.connect(Path(home, "index.sqlite"))) as index:
            runs = index.execute("SELECT started_at, seconds, shards FROM runs").fetchall()

    def rate(start: float, end: float) -> float:
        """Shards a second within a window. A run that is partly inside the window counts in proportion."""
        overlaps = ((min(end, at + seconds) - max(start, at)) / seconds * shards for at, seconds, shards in runs)
        return sum(max(overlap, 0) for overlap in overlaps) / (end - start)

    return [rate(*alone) / rate(*watched) for alone, watched in pairs]


def main() -> None:
    with chromium() as browser:
        print(f"On {CORES} cores, with Chromium {browser.version}")
        library, large = measure_pages(browser)
        ratios = measure_cost(browser)
    slowing, error = statistics.geometric_mean(ratios) - 1, statistics.stdev(ratios) / len(ratios) ** 0.5
    verdicts = [
        verdict("the library's job, rendered by the server", f"{library[0]:.0f} ms", library[0] < 300),
        verdict("the library's job, drawn", f"{library[1]:.0f} ms", library[1] < 300),
        verdict("the largest job's slowest page", f"{large:.0f} ms", large < 1000),
        verdict("five open pages", f"{slowing:+.1%} ± {error:.1%} over {len(ratios)} pairs", slowing < 0.05),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
