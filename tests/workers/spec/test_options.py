import pytest

from workers.spec.options import Options
from workers.spec.targets import UnknownTarget, find_target


@pytest.mark.parametrize("spelling", [[256], 256, "256", " 256 ", ["256"], (256,)])
def test_a_size_has_one_normal_form(spelling):
    assert Options(tile_sizes=spelling) == Options(tile_sizes=[256])


def test_sizes_may_be_in_bytes():
    assert Options(unroll_factors="16b, 2").unroll_factors == ("16B", 2)


@pytest.mark.parametrize("value", [[0], [-1], [1025], [1.5], [True], "lots", [[4]], {"a": 1}, "9" * 5000])
def test_a_bad_size_is_refused(value):
    with pytest.raises(ValueError, match="not a whole number from 1 to 1024"):
        Options(tile_sizes=value)


def test_a_triples_vendor_is_not_part_of_it():
    assert Options(host_triple="x86_64-pc-linux-gnu") == Options()


def test_a_target_is_found_however_it_is_typed():
    assert find_target(" SM_90A ").name == "sm_90a"


@pytest.mark.parametrize(("typo", "nearest"), [("sm80", "sm_80"), ("gxf942", "gfx942"), ("x86_64", "x86-64")])
def test_an_unknown_target_suggests_the_nearest(typo, nearest):
    with pytest.raises(UnknownTarget, match=f"Did you mean '{nearest}'"):
        find_target(typo)
