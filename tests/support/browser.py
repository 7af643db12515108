"""The system's Chromium, for tests and benchmarks."""

import contextlib
import os

from playwright.sync_api import sync_playwright

from tests.support.services import find_program

# Playwright turns most of Chromium's own traffic off. Whatever is left finds no host.
_LOOPBACK_ONLY = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic"]
CHROMIUM = os.environ.get("CHROMIUM", "chromium")


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        arguments = [*_LOOPBACK_ONLY, "--disable-gpu"]
        with contextlib.closing(
            playwright.chromium.launch(executable_path=find_program(CHROMIUM), args=arguments)
        ) as browser:
            yield browser
