import contextlib
import functools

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


@pytest.fixture(scope="module")
def context_for(browser):
    """Keeps a window open for each server, since a new window costs Chromium eight times as much as a new tab."""

    @functools.cache
    def context_for(url):
        context = browser.new_context(base_url=url)
        context.set_default_timeout(60_000)
        context.new_page()
        return context

    return context_for


@pytest.fixture
def open_page(context_for):
    """The test fails on any error in a console that it has not taken out of `errors`, or any request elsewhere."""

    @contextlib.contextmanager
    def watched(url):
        context = context_for(url)
        try:
            page, requested = context.new_page(), []
            page.errors = []
            page.on("console", lambda told: page.errors.extend([told.text] * (told.type in ("error", "warning"))))
            page.on("pageerror", lambda error: page.errors.append(str(error)))
            page.on("request", lambda request: requested.append(request.url))
            yield page
            assert page.errors == []
            assert all(each.startswith(f"{url}/") for each in requested)
        finally:
            for tab in context.pages[1:]:
                tab.close()
            context.clear_cookies()

    with contextlib.ExitStack() as opened:
        yield lambda url: opened.enter_context(watched(url))
