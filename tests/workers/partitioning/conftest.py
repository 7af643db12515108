import contextlib

import pytest

from farm.project.partitioner import Partitioner
from workers.spec.messages import Partitioning


@pytest.fixture(scope="session")
def cut(_private_farm):
    """Gives a graph's partition, or why it has none."""
    with contextlib.closing(Partitioner()) as partitioner:
        yield lambda text, **settings: partitioner.partition("g", text.encode(), Partitioning(**settings))
