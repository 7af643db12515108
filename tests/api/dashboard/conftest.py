import contextlib

import pytest
from playwright.sync_api import expect

from tests.support import need_program
from tests.support.browser import CHROMIUM, chromium

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    need_program(CHROMIUM)
    with chromium() as running:
        yield running


@pytest.fixture
def open_page(browser):
    """The test fails on any error in a console that it has not taken out of `errors`, or any request elsewhere."""

    @contextlib.contextmanager
    def watched(url):
        with contextlib.closing(browser.new_context(base_url=url)) as context:
            context.set_default_timeout(60_000)
            page, requested = context.new_page(), []
            page.errors = []
            page.on("console", lambda told: page.errors.extend([told.text] * (told.type in ("error", "warning"))))
            page.on("pageerror", lambda error: page.errors.append(str(error)))
            page.on("request", lambda request: requested.append(request.url))
            yield page
            assert page.errors == []
            assert all(each.startswith(f"{url}/") for each in requested)

    with contextlib.ExitStack() as opened:
        yield lambda url: opened.enter_context(watched(url))
