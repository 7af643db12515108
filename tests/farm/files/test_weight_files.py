"""The weights in a kernel's folder. test_atomic_folder.py kills their writer."""

import errno
import json
import os

import pytest

from farm.errors import ArtifactError
from farm.files.artifact_folder import write_folder
from farm.files.weight_files import WeightFiles
from tests.support import files_under, sha256

BLOBS = {sha256(data): data for data in (b"code", b"one", b"two", b"three")}
CODE, ONE, TWO, THREE = BLOBS


def write(folder, target, *weights):
    """Write one target, and return the weights that had to be read."""
    read = []
    artifacts = {"cubin": CODE} | {f"weight:../{number}": digest for number, digest in enumerate(weights)}
    description = {"ir": "same", "artifacts": artifacts} | ({"weights": []} if weights else {})
    files = WeightFiles(lambda digest: read.append(digest) or [BLOBS[digest]], folder.parent.glob("*"))
    write_folder(folder, {target: description}, BLOBS.__getitem__, weights=files)
    return set(read)


def described(folder):
    document = json.loads((folder / "metadata.json").read_text())
    return document["format"], list(document["targets"])


def test_targets_share_weights_and_new_weights_remove_the_old_ones_with_their_targets(tmp_path):
    folder = tmp_path / "k"
    assert write(folder, "sm_80", ONE, TWO, ONE) == {ONE, TWO}
    before = (folder / "weights" / ONE).stat()
    assert (write(folder, "sm_90", ONE, TWO, ONE), described(folder)) == (set(), (2, ["sm_80", "sm_90"]))
    assert (write(folder, "sm_90", ONE, THREE, ONE), described(folder)) == ({THREE}, (2, ["sm_90"]))
    assert files_under(folder).keys() == {"metadata.json", "sm_90.cubin", f"weights/{ONE}", f"weights/{THREE}"}
    after = (folder / "weights" / ONE).stat()
    assert (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    write(folder, "sm_90")
    assert (described(folder), (folder / "weights").exists()) == ((1, ["sm_90"]), False)


def test_a_damaged_copy_is_neither_kept_nor_shared(tmp_path):
    write(tmp_path / "a", "sm_80", ONE, TWO)
    (tmp_path / "a/weights" / ONE).write_bytes(b"own")
    assert write(tmp_path / "b", "sm_80", ONE, TWO) == {ONE}
    assert write(tmp_path / "a", "sm_80", ONE, TWO) == set()
    assert files_under(tmp_path / "a/weights") == {ONE: b"one", TWO: b"two"}
    assert (tmp_path / "a/weights" / ONE).samefile(tmp_path / "b/weights" / ONE)


def test_without_hard_links_each_folder_gets_a_copy(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    write(tmp_path / "a", "sm_80", ONE)
    write(tmp_path / "b", "sm_80", TWO)
    assert write(tmp_path / "b", "sm_80", ONE) == {ONE}
    assert files_under(tmp_path / "b") == files_under(tmp_path / "a")


def test_the_users_own_files_and_links_are_left_alone(tmp_path):
    write(tmp_path / "a", "sm_80", ONE)
    (tmp_path / "a/weights/notes.txt").write_text("mine")
    write(tmp_path / "a", "sm_80")
    assert files_under(tmp_path / "a/weights") == {"notes.txt": b"mine"}
    (tmp_path / "b").mkdir()
    (tmp_path / "b/weights").symlink_to(tmp_path / "a/weights")
    with pytest.raises(OSError, match="weights is a file or a link"):
        write(tmp_path / "b", "sm_80", ONE)


def test_a_digest_cannot_choose_a_path(tmp_path):
    with pytest.raises(ArtifactError, match="is not the digest of a weight"):
        write(tmp_path / "a", "sm_80", "../../elsewhere")
