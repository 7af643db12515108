"""`farm cache export` and `import`."""

import contextlib
import json
import stat
import warnings
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cache.keys import key_of
from farm.archives.exporter import export_archive
from farm.archives.importer import import_archive
from farm.archives.reader import Archive
from farm.errors import UsageError
from farm.inspection.search import search
from farm.spec.settings import MaintenanceSettings
from tests.support import blob_path, build_counts, farm_command, files_under, scale_by, sha256, write_project


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A folder with a `project`, its built files in `out`, its cache in `home`, and that as `cache.zip`."""
    folder = tmp_path_factory.mktemp("exported")
    write_project(folder / "project", {"one": scale_by(1), "two": scale_by(2)}, ["sm_80", "sim"])
    farm_command("build", "project", "-o", "out", "--store", "home", cwd=folder)
    assert farm_command("cache", "export", "cache.zip", "--with-sources", "--store", "home", cwd=folder).returncode == 0
    return folder


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def check(path, **limits):
    with contextlib.closing(Archive(path, MaintenanceSettings(**limits))) as archive:
        return [archive.entry(key) for key in archive.contents.entries], archive.contents


def test_an_imported_cache_hits_explains_and_exports_the_same_archive(exported, tmp_path, home):
    assert farm_command("cache", "import", exported / "cache.zip").stdout.startswith("Added 4 entries.")
    assert json.loads(farm_command("cache", "import", exported / "cache.zip", "--json").stdout)["present"] == 4
    farm_command("cache", "export", tmp_path / "again.zip", "--with-sources")
    assert (tmp_path / "again.zip").read_bytes() == (exported / "cache.zip").read_bytes()
    edited = write_project(tmp_path / "project", {"one": scale_by(5)})
    assert "5.000000e+00" in farm_command("explain", edited).stdout
    assert build_counts("build", exported / "project", "-o", tmp_path / "out") == (4, 0, 0)
    assert files_under(tmp_path / "out") == files_under(exported / "out")


def test_an_archive_holds_no_source_unless_asked_and_still_hits(exported, tmp_path, home):
    farm_command("cache", "export", plain := tmp_path / "plain.zip", "--store", exported / "home")
    holds_source = [
        any(b"stablehlo.multiply" in data for data in members_of(path).values())
        for path in (plain, exported / "cache.zip")
    ]
    assert holds_source == [False, True]
    farm_command("cache", "import", plain)
    assert build_counts("build", exported / "project") == (4, 0, 0)


def test_an_imported_link_is_found_by_its_kernels_name(tmp_path, open_at):
    project = write_project(tmp_path / "project", {"my-kernel": scale_by(1)})
    assert farm_command("build", project, "--link", "linked", "--store", "old", cwd=tmp_path).returncode == 0
    export_archive(open_at(tmp_path / "old", tmp_path / "old/index.sqlite"), tmp_path / "cache.zip")
    cache = open_at(tmp_path / "new", tmp_path / "new/index.sqlite")
    with contextlib.closing(Archive(tmp_path / "cache.zip", MaintenanceSettings())) as archive:
        import_archive(cache, archive)
    for text in ("my-kernel", "libfarm_my_kernel.so"):
        assert ("my-kernel", "link") in {(each.name, each.target) for each in search(cache.database, text).entries}


def test_an_archive_passes_through_each_store_and_index(exported, cache, tmp_path):
    with contextlib.closing(Archive(exported / "cache.zip", MaintenanceSettings())) as archive:
        assert import_archive(cache, archive).added == 4
    export_archive(cache, tmp_path / "again.zip", with_sources=True)
    assert members_of(tmp_path / "again.zip") == members_of(exported / "cache.zip")


def test_a_manifests_entries_come_from_a_server_and_other_tools_entries_travel_too(server, tmp_path, home):
    project = write_project(tmp_path / "project", {"one": scale_by(1), "two": scale_by(2)})
    farm_command("build", project, "-t", "sm_80,sim", "--server", server.url)
    farm_command("cache", "export", tmp_path / "some.zip", "--manifest", project, "--server", server.url)
    assert [entry.parts["target"] for entry in check(tmp_path / "some.zip")[0]] == ["sm_80", "sm_80"]

    server.http.put("/ccache/ab/cd", content=(large := bytes(range(256)) * 10_000))
    farm_command("cache", "export", tmp_path / "all.zip", "--store", server.home)
    server.http.delete("/ccache/ab/cd")
    assert "Added 1 entry." in farm_command("cache", "import", tmp_path / "all.zip", "--store", server.home).stdout
    assert server.http.get("/ccache/ab/cd").content == large


def test_an_export_leaves_out_what_is_missing_or_damaged_and_says_so(exported, tmp_path, home):
    farm_command("cache", "import", exported / "cache.zip")
    cubin = (exported / "out/one/sm_80.cubin").read_bytes()
    blob_path(home, sha256(cubin)).write_bytes(cubin[::-1])
    done = farm_command("cache", "export", tmp_path / "a.zip", "--manifest", exported / "project", "-t", "sm_80,sm_90")
    assert (done.returncode, "Left out 3 entries" in done.stderr, len(check(tmp_path / "a.zip")[0])) == (1, True, 1)


def test_the_cache_that_is_used_is_named_and_a_mistyped_one_is_refused(exported, tmp_path, home):
    done = farm_command("cache", "import", exported / "cache.zip", FARM_SERVER="127.0.0.1:1")
    assert (f"{home} had 0 already" in done.stdout, "FARM_SERVER is not used" in done.stderr) == (True, True)
    done = farm_command("cache", "export", "a.zip", "--store", "typo", cwd=tmp_path)
    assert (done.returncode, "there is no cache in" in done.stderr, list(tmp_path.iterdir())) == (2, True, [home])


def first(members, folder):
    return next(name for name in members if name.startswith(folder))


def with_record(members, change):
    name = first(members, "entries/")
    change(record := json.loads(members[name]))
    return members | {name: json.dumps(record).encode()}


def with_contents(members, change):
    change(contents := json.loads(members["archive.json"]))
    return members | {"archive.json": json.dumps(contents).encode()}


def with_entry(members, parts):
    record = {"format": 1, "key": (key := key_of(parts)), "parts": parts, "artifacts": {}, "sizes": {}, "metadata": {}}
    listed = with_contents(members, lambda contents: contents["entries"].update({key: {}}))
    return listed | {f"entries/{key[:2]}/{key}.json": json.dumps(record).encode()}


def link(name):
    member = zipfile.ZipInfo(name)
    member.external_attr = (stat.S_IFLNK | 0o777) << 16
    return member


def packed(name, method):
    member = zipfile.ZipInfo(name)
    member.compress_type = method
    return member


EMPTY = f"blobs/e3/{sha256(b'')}"
HOSTILE = {
    "an escape": (lambda members: members | {"../outside": b"x"}, "../outside"),
    "an absolute name": (lambda members: members | {f"/{EMPTY}": b""}, "did not put there"),
    "a link": (lambda members: members | {link(EMPTY): b""}, "did not put there"),
    "a name twice": (lambda members: members | {zipfile.ZipInfo("archive.json"): b"{}"}, "did not put there"),
    "bzip2": (lambda members: members | {packed(EMPTY, zipfile.ZIP_BZIP2): b""}, "another method"),
    "other bytes": (lambda members: members | {(n := first(members, "blobs/")): members[n][::-1]}, "match its digest"),
    "no blob": (lambda members: {n: members[n] for n in members if n != first(members, "blobs/")}, "is missing"),
    "no record": (lambda members: {n: members[n] for n in members if n != first(members, "entries/")}, "lacks entries"),
    "no contents": (lambda members: {}, "lacks archive.json"),
    "other parts": (lambda members: with_record(members, lambda it: it["parts"].update(target="sm_90")), "damaged"),
    "other options": (
        lambda members: with_record(members, lambda it: it["metadata"]["options"].update(enable_ftz=True)),
        "not of that key",
    ),
    "an odd artifact": (
        lambda members: with_record(members, lambda it: it["artifacts"].update({"../x": it["artifacts"]["host"]})),
        "not of that key",
    ),
    "an unknown namespace": (lambda members: with_entry(members, {"namespace": "x", "name": "y"}), "not of that key"),
    "a later format": (lambda members: with_contents(members, lambda it: it.update(format=3)), "later kernel-farm"),
    "an odd kernel": (
        lambda members: with_contents(members, lambda it: next(iter(it["entries"].values())).update(kernels={"\0": 1})),
        "archive.json is damaged",
    ),
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_a_hostile_archive_is_refused_by_name(exported, tmp_path, kind):
    change, cause = HOSTILE[kind]
    with zipfile.ZipFile(tmp_path / "bad.zip", "w") as archive, warnings.catch_warnings(action="ignore"):
        for member, data in change(members_of(exported / "cache.zip")).items():
            archive.writestr(member, data)
    with pytest.raises(UsageError, match=cause):
        check(tmp_path / "bad.zip")


@pytest.mark.parametrize(("limit", "cause"), [("max_size", "budget of 1 KiB"), ("max_blob_size", "limit of 1 KiB")])
def test_an_archive_that_unpacks_past_a_limit_is_refused(exported, limit, cause):
    with pytest.raises(UsageError, match=cause):
        check(exported / "cache.zip", **{limit: 1024})


@given(from_end=st.booleans(), offset=st.integers(0, 3000), flip=st.integers(1, 255))
def test_a_changed_byte_is_refused_or_changes_nothing(exported, from_end, offset, flip):
    data = bytearray((exported / "cache.zip").read_bytes())
    data[-1 - offset if from_end else offset] ^= flip
    (exported / "changed.zip").write_bytes(data)
    with contextlib.suppress(UsageError):
        assert check(exported / "changed.zip") == check(exported / "cache.zip")


def test_a_refused_archive_leaves_nothing_behind(exported, tmp_path, home):
    (tmp_path / "cut.zip").write_bytes((exported / "cache.zip").read_bytes()[:-100])
    done = farm_command("cache", "import", tmp_path / "cut.zip")
    assert (done.returncode, "cut short" in done.stderr, home.exists()) == (2, True, False)
