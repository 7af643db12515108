from hypothesis import given
from hypothesis import strategies as st

from cache.keys import key_of

parts = st.dictionaries(st.text("ab", max_size=3), st.text("ab", max_size=3), max_size=3)


@given(parts, parts)
def test_keys_are_equal_exactly_when_their_parts_are(first, second):
    assert (key_of(first) == key_of(second)) == (first == second)


def test_parts_do_not_run_together():
    assert len({key_of({"a": "bc"}), key_of({"ab": "c"}), key_of({"a": "b", "c": ""})}) == 3


def test_the_order_of_parts_does_not_matter():
    assert key_of({"a": "1", "b": "2"}) == key_of({"b": "2", "a": "1"})
