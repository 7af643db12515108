import json

import pytest

import farm
from tests.support import ADD, files_under, tf_op


def save(folder, source, *targets, **options):
    for target in targets:
        farm.compile(source, target, **options).save(folder)


def test_the_best_target_that_runs_here_is_loaded(tmp_path):
    save(tmp_path / "add", ADD, "gfx900", "sim", "x86-64", "host", "aarch64")
    program = farm.load(tmp_path / "add")
    assert (program.target, program.key, program(1.0, 2.0)) == (farm.compile(ADD).target, farm.compile(ADD).key, 3)
    assert farm.load(tmp_path, "SIM")(1.0, 2.0) == 3


def test_when_nothing_fits_the_error_lists_what_is_there(tmp_path):
    save(tmp_path, ADD, "gfx900", "gfx902")
    with pytest.raises(farm.ArtifactError, match=r"can run none of the targets.*\n.*gfx90[02]"):
        farm.load(tmp_path)
    with pytest.raises(farm.ArtifactError, match="not built for sim; it holds gfx900, gfx902"):
        farm.load(tmp_path, "sim")


def test_another_programs_files_do_not_stay_beside_a_new_one(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    save(tmp_path, ADD, "sm_80", "sim")
    save(tmp_path, tf_op("Sub"), "sim")
    assert files_under(tmp_path).keys() == {"notes.txt", "metadata.json", "sim.so", "host.so"}
    assert farm.load(tmp_path)(1.0, 2.0) == -1


def test_targets_with_different_host_code_each_keep_their_own(tmp_path):
    save(tmp_path, ADD, "sim64", max_supported_rank=2)
    save(tmp_path, ADD, "sim")
    assert len(list(tmp_path.glob("host*.so"))) == 2
    assert [farm.load(tmp_path, target)(1.0, 2.0) for target in ("sim", "sim64")] == [3, 3]


def rewrite(folder, change):
    document = json.loads((folder / "metadata.json").read_text())
    change(document)
    (folder / "metadata.json").write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("harm", "says"),
    [
        (lambda folder: (folder / "sim.so").write_bytes(b"\x7fELF"), "does not match its digest"),
        (lambda folder: (folder / "host.so").unlink(), "cannot read .*host.so"),
        (lambda folder: (folder / "metadata.json").write_text("[1"), "is damaged"),
        (lambda folder: (folder / "metadata.json").unlink(), "cannot read .*metadata.json"),
        (lambda folder: rewrite(folder, lambda each: each.update(format=3)), "has format 3"),
        (lambda folder: rewrite(folder, lambda each: each["targets"]["sim"].pop("signature")), "is damaged"),
        (lambda folder: rewrite(folder, lambda each: each["targets"]["sim"]["files"].update(host="../x")), "outside"),
    ],
)
def test_a_damaged_folder_is_an_error_and_saving_again_mends_it(tmp_path, harm, says):
    save(tmp_path, ADD, "sim")
    harm(tmp_path)
    with pytest.raises(farm.ArtifactError, match=says):
        farm.load(tmp_path)
    save(tmp_path, ADD, "sim")
    assert farm.load(tmp_path)(1.0, 2.0) == 3
