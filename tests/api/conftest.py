import contextlib

import pytest

from tests.support.ray_cluster import RayCluster
from tests.support.server import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with contextlib.closing(Server(tmp_path_factory.mktemp("served"))) as running:
        yield running


@pytest.fixture
def start_server(tmp_path):
    with contextlib.ExitStack() as running:

        def start(*arguments, **options):
            return running.enter_context(contextlib.closing(Server(tmp_path, *arguments, **options)))

        yield start


@pytest.fixture
def cluster():
    with contextlib.closing(RayCluster()) as running:
        yield running
