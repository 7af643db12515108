"""A folder that revision 543282d built. A simulator image holds its own scheduler, which reads our launch record."""

from pathlib import Path

import farm
from tests.support import assert_same, numbered


def test_a_released_simulator_image_still_runs():
    x = numbered(3, 8192) % 7
    assert_same(farm.load(Path(__file__).with_name("released"))(x), x.sum(1))
