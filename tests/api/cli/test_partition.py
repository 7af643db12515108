"""`farm partition`, and a manifest's `tier`."""

import codecs
import contextlib
import json

import pytest

import farm
from farm.project.manifest import read_manifest
from farm.project.partition_folder import as_project
from farm.project.partitioner import Partitioner
from tests.support import ADD, build_counts, farm_command, files_under
from tests.support.graphs import assert_ranks, ranking
from workers.spec.messages import Partitioning


@pytest.fixture
def model(tmp_path):
    (path := tmp_path / "model.mlir").write_text(ranking())
    return path


def manifest(folder, *lines):
    (folder / "farm.toml").write_text("\n".join(['targets = ["host"]', "[[kernel]]", *lines]))
    return folder


def test_the_written_clusters_build_and_with_the_rest_give_the_graphs_results(tmp_path, model):
    said = farm_command("partition", model, "-t", "HOST,sim", "-o", parts := tmp_path / "parts").stdout
    assert f"{model}:4: tf.Unique stays out [tier]" in said
    assert "7 ops in 2 clusters, and 3 outside" in said
    assert sum(build_counts("build", parts, "-o", tmp_path / "built")[:2]) == 4
    assert_ranks(parts / "model.remaining.mlir", tmp_path / "built")

    (other := tmp_path / "windows" / model.name).parent.mkdir()
    other.write_bytes(codecs.BOM_UTF8 + ranking().replace("\n", "\r\n").encode())
    printed = farm_command("partition", other, "-t", "host,sim", "-o", tmp_path / "again", "--json").stdout
    assert files_under(tmp_path / "again") == files_under(parts)
    assert json.loads(printed) == json.loads((parts / "partition.json").read_text())


def test_a_second_run_leaves_no_stale_cluster_and_spares_the_users_files(tmp_path, model):
    (tmp_path / "model_cluster_99.mlir").write_text("mine")
    farm_command("partition", model, "--max-cluster-size", "1", "-o", tmp_path)
    assert (tmp_path / "model_cluster_6.mlir").exists()
    nothing = farm_command("partition", model, "--min-cluster-size", "9", "-o", tmp_path)
    assert "nothing to build" in nothing.stdout
    kept = {"model.mlir", "model_cluster_99.mlir", "model.remaining.mlir", "partition.json"}
    assert files_under(tmp_path).keys() == kept

    (tmp_path / "farm.toml").write_text("# mine")
    before = files_under(tmp_path)
    refused = farm_command("partition", model, "-o", tmp_path)
    assert (refused.returncode, "farm.toml was not written by kernel-farm" in refused.stderr) == (2, True)
    assert files_under(tmp_path) == before


@pytest.fixture
def cut_ranking():
    with contextlib.closing(Partitioner()) as partitioner:
        yield lambda: partitioner.partition("model", ranking().encode(), Partitioning())


def test_the_graph_being_read_is_never_replaced(tmp_path, cut_ranking):
    project = as_project("model", cut_ranking(), "model.mlir", ["host"])
    project.write(tmp_path, ())
    with pytest.raises(farm.UsageError, match="is the graph being partitioned"):
        project.check_writable(tmp_path, tmp_path / "model.remaining.mlir")


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("model_cluster_0.mlir", "// tuned", "was edited"),
        ("partition.json", "[]", "is not the record"),
        ("partition.json", '{"format": 1, "clusters": [], "files": {"../model.mlir": ""}}', "is not the record"),
        ("partition.json", '{"format": 2, "clusters": [], "files": {}}', "upgrade"),
    ],
)
def test_a_folder_that_was_changed_is_not_overwritten(tmp_path, cut_ranking, name, text, said):
    project = as_project("model", cut_ranking(), "model.mlir", ["host"])
    project.write(tmp_path, ())
    project.check_writable(tmp_path)
    (tmp_path / name).write_text(text)
    with pytest.raises(farm.UsageError, match=said):
        project.check_writable(tmp_path)


def test_a_damaged_memory_of_a_partition_is_not_used(home, cut_ranking):
    first = cut_ranking()
    (remembered,) = (home / "partitions").iterdir()
    remembered.write_bytes(remembered.read_bytes().replace(b"tf.Tanh", b"tf.Sinh"))
    assert cut_ranking() == first


def test_a_source_that_does_not_parse_fails_and_writes_nothing(tmp_path):
    (tmp_path / "bad.mlir").write_text(ADD.replace("%x1)", "%z)"))
    done = farm_command("partition", "bad.mlir", "-o", "parts", cwd=tmp_path)
    assert (done.returncode, "bad.mlir:2:" in done.stderr, (tmp_path / "parts").exists()) == (1, True, False)


def test_a_tier_builds_each_cluster_and_a_rebuild_starts_no_compiler(tmp_path, model):
    out = tmp_path / "out"
    manifest(tmp_path, 'source = "model.mlir"', 'tier = "all"', "max_cluster_size = 3", 'entry = "main"')
    assert sum(build_counts("build", tmp_path, "-o", out)[:2]) == 3
    # No compile process could answer within these limits.
    assert build_counts("build", tmp_path, FARM_COMPILE_MEMORY_MIB="1", FARM_COMPILE_SECONDS="1e-9") == (3, 0, 0)

    manifest(tmp_path, 'source = "model.mlir"', 'tier = "all"')
    farm_command("build", tmp_path, "-o", out)
    names = {"model_cluster_0", "model_cluster_1", "model.remaining.mlir", "model.partition.json"}
    assert {path.name for path in out.iterdir()} == names
    assert_ranks(out / "model.remaining.mlir", out)


def test_each_line_of_a_cluster_leads_to_its_op_in_the_graph(tmp_path, model):
    for kernel in read_manifest(manifest(tmp_path, 'source = "model.mlir"', 'tier = "ALL"')):
        assert kernel.origin.label == str(model)
        for number, text in enumerate(kernel.source.decode().splitlines()[1:-2], 2):
            line, column = kernel.origin.locate(number, 1)
            assert ranking().splitlines()[line - 1][column - 1 :].split('"')[:2] == ["", text.split('"')[1]]


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (['source = "model.mlir"', 'tier = "tier1reduction"'], r":4:1: .*Did you mean 'tier1reductions'"),
        (['source = "model.mlir"', "tier = 1"], r":4:1: .*text in quotes"),
        (['source = "model.mlir"', "max_cluster_size = 4"], r":4:1: .*needs a `tier`"),
        (['source = "model.mlir"', 'tier = "all"', "min_cluster_size = true"], r":5:1: .*integer"),
        (['source = "model.mlir"', 'tier = "all"', "min_cluster_size = 3", "max_cluster_size = 2"], r":6:1: .*below"),
        (['source = "model.mlir"', 'tier = "all"', "min_cluster_size = 9"], "nothing to build"),
        (['op = "Abs"', 'types = ["f32"]', 'tier = "all"'], r":5:1: .*nothing to partition"),
    ],
)
def test_a_manifests_mistakes_are_named_at_their_place(tmp_path, model, lines, said):
    with pytest.raises(farm.UsageError, match=said):
        read_manifest(manifest(tmp_path, *lines))
