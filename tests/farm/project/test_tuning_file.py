"""Reading and writing farm.tuning.toml, and which shards its entries reach."""

import pytest

from farm.errors import UsageError
from farm.project.manifest import read_manifest
from farm.project.tuning_file import TuningFile, Winner, read_tuning
from tests.support import ADD, write_project
from workers.spec.tuning import configs_in

ENTRY = """[kernels.add.sm_80.farm_map_1]
shape = "4x?"
config = { schedule = "VectorMap", block_size = 64, is_peeled = true }
speedup = 1.25
"""
# Every later release must read this.
FORMAT_1 = f"format = 1\n\n{ENTRY}"
CONFIG = {"schedule": "VectorMap", "block_size": 64, "is_peeled": True}


@pytest.fixture
def path(tmp_path):
    return write_project(tmp_path, {"add": ADD, "other": ADD}, ["sm_80", "sm_90"]) / "farm.tuning.toml"


@pytest.mark.parametrize(
    "text", [FORMAT_1, "\ufeff" + FORMAT_1.replace("\n", "\r\n"), FORMAT_1.replace("sm_80", "SM_80") + "later = 1"]
)
def test_an_entry_reaches_its_own_shard_alone(path, text):
    path.write_bytes(text.encode())
    tuned = {(each.name, at): it.tuning for each in read_manifest(path.parent) for at, it in each.shards.items()}
    assert configs_in(tuned.pop(("add", "sm_80"))) == {"farm_map_1": CONFIG}
    assert set(tuned.values()) == {()}


def test_what_is_written_reads_back_and_keeps_another_writer_s_entries(path):
    first, second, odd = TuningFile(path), TuningFile(path), 'a.b "é" 😀' + "x" * 120
    first.replace(odd, "x86-64-v4", {"k": Winner({"text": 'a"\\b', "share": 0.5})})
    second.replace("add", "sm_80", {"farm_map_1": Winner(CONFIG, "4x?", 1.25)})
    assert path.read_text().endswith(f"\n\n{ENTRY}")
    assert read_tuning(path).winners == second.winners and len(second.winners) == 2
    first.replace(odd, "x86-64-v4", {})
    assert path.read_text().partition("\n")[2] == FORMAT_1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"format = 1\n<<<<<<< HEAD\n{ENTRY}=======\n>>>>>>> theirs\n", ":2:1: .*conflict"),
        (FORMAT_1 + ENTRY, ":7:.*twice"),
        (FORMAT_1 + ENTRY.replace("sm_80", "SM_80"), ":7:.*sm_80 is here twice"),
        ("", "starts with `format = 1`"),
        ("format = 2", ":1:1: .*upgrade"),
        (FORMAT_1.replace("kernels", "kernel"), ":3:.*Did you mean 'kernels'"),
        (FORMAT_1.replace("sm_80", "sm_8"), ":3:.*sm_8"),
        (FORMAT_1.replace("farm_map_1", '"\\u001b[2J"'), r":3:.*\\x1b.* is not a name"),
        (FORMAT_1.replace("64", "[64]"), ":5:1: .*`block_size` is not a number"),
        (FORMAT_1.replace("64", "nan"), ":5:1: .*`block_size` is not a number"),
        (FORMAT_1.replace("64", "9" * 5000), ":5:.*longer than"),
        (FORMAT_1.replace("config", "konfig"), ":3:.*a configuration is a table"),
        (FORMAT_1.replace("1.25", "inf"), ":6:1: .*positive number"),
        ("format = 1\nkernels = 3", ":2:1: .*an entry is a table"),
        ("format = 1\nkernels = " + "[" * 5000, "nested too deeply"),
        (FORMAT_1[:-30], r"error \[tuning\]"),
    ],
    ids=range(16),
)
def test_a_malformed_file_is_refused_with_its_place(path, text, message):
    path.write_text(text)
    with pytest.raises(UsageError, match=message):
        read_manifest(path.parent)


def test_a_kernel_that_has_left_the_manifest_is_named(path, caplog):
    path.write_text(FORMAT_1.replace("add", "renamed"))
    assert not any(options.tuning for each in read_manifest(path.parent) for options in each.shards.values())
    assert "is stale: the manifest lacks 'renamed'" in caplog.text
