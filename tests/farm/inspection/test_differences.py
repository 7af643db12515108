import difflib

from hypothesis import given
from hypothesis import strategies as st

from farm.inspection.differences import ir_diff

LINES = [f"line {number}" for number in range(50_000)]


@given(at=st.integers(0, 30), removed=st.integers(0, 3), added=st.integers(1, 3))
def test_a_diff_is_the_one_that_comparing_everything_gives(at, removed, added):
    old = LINES[:30]
    new = [*old[:at], *["new"] * added, *old[at + removed :]]
    whole = difflib.unified_diff(old, new, "last build", "now", n=2, lineterm="")
    assert ir_diff("\n".join(old), "\n".join(new)) == "\n".join(whole)


def test_a_long_diff_is_cut_and_says_so():
    lines = ir_diff("\n".join(LINES), "\n".join([*LINES[:40_000], *map(str.upper, LINES[40_000:])])).splitlines()
    assert (len(lines), lines[2].startswith("@@ -39999,"), lines[-1]) == (201, True, "… and more")


def test_long_lines_that_differ_at_their_ends_do_not_look_alike():
    removed, added = ir_diff("x" * 10**6 + "1", "x" * 10**6 + "2").splitlines()[3:]
    assert (removed[1:] != added[1:], len(removed) < 400) == (True, True)
