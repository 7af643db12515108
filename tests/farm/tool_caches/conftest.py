import contextlib

import pytest

from tests.support.server import Server


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with contextlib.closing(Server(tmp_path_factory.mktemp("tools"))) as running:
        running.writer = running.token("main", "cache-write:jax,cache-write:inductor")
        running.reader = running.token("pulls", "read")
        yield running
