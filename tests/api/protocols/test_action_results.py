"""The messages of Bazel's cache. test_protocols.py has what the server does with them."""

import pytest
from google.protobuf import descriptor_pool

from api.protocols import reapi
from api.protocols.action_results import MAX_ITEMS, Malformed, children_of_directory, files_of_tree, outputs_of_result
from scripts.reapi_messages import up_to_date_files


def test_the_generated_files_are_up_to_date():
    assert [path.name for path, contents in up_to_date_files().items() if path.read_bytes() != contents] == []


def test_the_messages_stay_out_of_the_pool_that_other_packages_use():
    assert reapi.Digest.DESCRIPTOR.file.pool is not descriptor_pool.Default()


@pytest.mark.parametrize("result", [b"\x52\x00", b"\x5a\x00", b"\x62\x00", b"\x2a\x01x", b"\x20\x01"])
def test_a_symlink_inlined_output_or_a_failure_is_something_to_deliver(result):
    assert outputs_of_result(result) == (set(), set(), set())


@pytest.mark.parametrize("parse", [outputs_of_result, files_of_tree, children_of_directory])
@pytest.mark.parametrize("item", [b"\x12\x00", b"\x92\x00\x00"])
def test_millions_of_empty_items_are_refused_before_any_is_built(parse, item):
    # The parser would object to the last byte, if it ran.
    with pytest.raises(Malformed, match="500,000 items"):
        parse(item * 6 * MAX_ITEMS + b"\xff")
