"""The flags of `farm build` that CI pipelines use."""

import contextlib
import dataclasses
import json
import shutil
import threading
from xml.etree import ElementTree

import pytest

from farm.cache_access.connections import open_cache
from farm.client.remote_farm import RemoteFarm
from farm.errors import FarmUnavailable
from farm.project.manifest import read_manifest
from farm.spec.locations import Locations
from tests.support import (
    CRASHES,
    blob_path,
    build_counts,
    farm_command,
    files_under,
    scale_by,
    sha256,
    with_tool_version,
    write_project,
)
from tests.support.server import Server
from tests.support.services import free_port

BLOB_GETS = {"method": "GET", "route": "/v1/blobs/{sha256}"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with contextlib.closing(Server(tmp_path_factory.mktemp("pipelines"))) as running:
        running.as_writer = {"FARM_SERVER": running.url, "FARM_TOKEN": running.token("main", "submit")}
        running.as_reader = {"FARM_SERVER": running.url, "FARM_TOKEN": running.token("pulls", "read")}
        running.http.headers["Authorization"] = f"Bearer {running.as_reader['FARM_TOKEN']}"
        yield running


def project_of(tmp_path, *factors, targets=("sm_80",)):
    return write_project(tmp_path / "project", {f"k{factor}": scale_by(factor) for factor in factors}, targets)


def results_of(*arguments, **environment):
    return json.loads(farm_command("build", *arguments, "--json", **environment).stdout)["results"]


def poison(home, key):
    """As a faulty worker would: other bytes, under their own digest."""
    cache = open_cache(Locations(str(home), home / "index.sqlite"))
    with contextlib.closing(cache.database):
        entry = cache.entry(key)
        contents = {digest: cache.read(digest) for digest in entry.sizes if digest != entry.artifacts["cubin"]}
        contents[sha256(b"poison")] = b"poison"
        sizes = {digest: len(data) for digest, data in contents.items()}
        artifacts = entry.artifacts | {"cubin": sha256(b"poison")}
        cache.add_entries([dataclasses.replace(entry, artifacts=artifacts, sizes=sizes)], contents)


@pytest.mark.parametrize("is_served", [False, True])
def test_cached_only_fails_on_a_miss_and_compiles_nothing(tmp_path, home, server, is_served):
    writer, reader = (server.as_writer, server.as_reader) if is_served else ({}, {})
    project, out = project_of(tmp_path, 1, 2), tmp_path / "out"
    farm_command("build", project, "-o", tmp_path / "built", **writer)
    assert farm_command("build", project, "--cached-only", "-o", out, **reader).returncode == 0
    assert files_under(out) == files_under(tmp_path / "built")
    write_project(project, {"k2": scale_by(3)})
    for _ in range(2):
        missed = farm_command("build", project, "--cached-only", "-o", out, **reader)
        assert (missed.returncode, "1 cached, 0 compiled, 1 failed" in missed.stdout) == (1, True)
    assert "k2.mlir: error [lookup]: it is not in the cache" in missed.stderr
    assert {name.partition("/")[0] for name in files_under(out)} == {"k1"}


def test_downloads_are_kept_so_that_nothing_is_fetched_or_compiled_twice(tmp_path, home, server):
    project = project_of(tmp_path, 10, 11, targets=["sm_80", "gfx942"])
    before = server.metric("farm_http_requests_total", **BLOB_GETS)
    results = results_of(project, "-o", tmp_path / "first", **server.as_writer)
    digests = {digest for result in results for digest in result["artifacts"].values()}
    damaged = blob_path(home, results[0]["artifacts"]["cubin"])
    farm_command("build", project, "-o", tmp_path / "second", **server.as_writer)
    assert server.metric("farm_http_requests_total", **BLOB_GETS) - before == len(digests)
    assert build_counts("build", project, "-o", tmp_path / "local") == (4, 0, 0)
    damaged.write_bytes(damaged.read_bytes()[::-1])
    farm_command("build", project, "-o", tmp_path / "third", **server.as_writer)
    (tmp_path / "file").touch()
    unkept = farm_command("build", project, "-o", tmp_path / "unkept", FARM_HOME=tmp_path / "file", **server.as_writer)
    assert (unkept.returncode, "Downloads are not kept" in unkept.stderr) == (0, True)
    for folder in ("second", "local", "third", "unkept"):
        assert files_under(tmp_path / folder) == files_under(tmp_path / "first")


def test_a_read_only_build_takes_the_hits_and_compiles_the_rest_here(tmp_path, home, server):
    farm_command("build", project_of(tmp_path, 20), **server.as_writer)
    project = project_of(tmp_path, 21)
    refused = farm_command("build", project, "--fallback", "local", **server.as_reader)
    assert (refused.returncode, "scope 'submit'" in refused.stderr) == (2, True)
    assert build_counts("build", project, "--read-only", **server.as_reader) == (1, 1, 0)
    assert farm_command("lookup", project, **server.as_reader).returncode == 1
    other_tools = with_tool_version(tmp_path / "other", "llvmlite", "0.1") | server.as_reader
    said = farm_command("build", project, "--read-only", **other_tools)
    assert ("another llvmlite" in said.stderr, "0 cached, 2 compiled" in said.stdout) == (True, True)
    unchecked = farm_command("build", project, "--cached-only", "--check", **other_tools)
    assert (unchecked.returncode, "llvmlite was 0.50.0, and is 0.1" in unchecked.stderr) == (1, True)


@pytest.mark.parametrize("is_served", [False, True])
def test_check_and_locked_each_find_wrong_bytes_and_write_no_file_for_them(tmp_path, home, server, is_served):
    environment, project = server.as_writer if is_served else {}, project_of(tmp_path, 30, 31)
    good = farm_command("build", project, "--check", "--write-lock", **environment)
    assert (good.returncode, "gave the same bytes" in good.stdout) == (0, True)
    key = results_of(project, "--locked", **environment)[1]["key"]
    poison(server.home if is_served else home, key)
    for flag, cause in (("--check", f"purge --key {key}"), ("--locked", "its key is the one in the lock file")):
        found = farm_command("build", project, flag, "-o", tmp_path / flag, **environment)
        assert (found.returncode, "1 cached, 0 compiled, 1 failed" in found.stdout) == (1, True)
        assert (cause in found.stderr, [each.name for each in (tmp_path / flag).iterdir()]) == (True, ["k30"])


def test_a_lock_file_follows_the_manifest_only_when_told_to(tmp_path, home):
    project = project_of(tmp_path, 1, 2, targets=["sm_80", "sim"])
    lock = project / "farm.lock"

    def locked(*arguments):
        done = farm_command("build", project, "--locked", *arguments)
        return done.returncode, done.stderr

    assert (locked()[0], "--write-lock" in locked()[1]) == (2, True)
    assert f"Wrote {lock}." in farm_command("build", project, "--write-lock").stdout
    written = lock.read_bytes()
    farm_command("build", project, "--write-lock", "-t", "sim")
    assert lock.read_bytes() == written
    lock.write_bytes(b"\xef\xbb\xbf" + written.replace(b"\n", b"\r\n"))
    write_project(project, {"k1": "// A comment.\n" + scale_by(1)}, ["sm_80", "sim"])
    assert locked() == locked("-t", "sim") == (0, "")

    write_project(project, {"k2": scale_by(3), "k4": scale_by(4)}, ["sm_80", "sim"])
    code, said = locked()
    assert (code, "source, options or tools changed" in said, "is not in the lock file" in said) == (1, True, True)
    (project / "k2.mlir").unlink()
    assert "has 'k2' for 'sim', and the manifest does not" in locked()[1]
    write_project(project, {"k4": "func.func @"})
    assert (farm_command("build", project, "--write-lock").returncode, b"k2" in lock.read_bytes()) == (1, True)

    for text, cause in [
        (written.replace(b' "kernels"', b'<<<<<<< HEAD\n "kernels"'), "farm.lock:3: error [lock]: it holds a merge"),
        (written.replace(b'"format": 1', b'"format": 2'), "later kernel-farm"),
        (b"[]", "is not a lock file"),
    ]:
        lock.write_bytes(text)
        code, said = locked()
        assert (code, cause in said) == (2, True)


def test_junit_has_a_case_for_each_shard_and_keeps_users_text_as_text(tmp_path, home):
    sources = {'<good & "plain">': scale_by(1), "bad": '"x\\01]]><y>"() : () -> () \x01', "crash": CRASHES}
    report = tmp_path / "reports/farm.xml"
    assert farm_command("build", write_project(tmp_path / "project", sources), "--junit", report).returncode == 1
    (suite,) = ElementTree.parse(report).getroot()
    assert [suite.get(count) for count in ("tests", "failures", "errors", "skipped")] == ["3", "1", "1", "0"]
    cases = {(case.get("classname"), case.get("name")): case[0] for case in suite}
    assert [cases[name, "sm_80"].tag for name in sources] == ["system-out", "failure", "error"]
    assert "bad.mlir:1:" in cases["bad", "sm_80"].text
    farm_command("build", tmp_path / "project", "--junit", report, "--server", f"127.0.0.1:{free_port()}")
    assert not report.exists()
    report.write_text("<testsuites/>")
    assert (farm_command("build", tmp_path / "project", "--junit", report, "--locked").returncode, report.exists()) == (
        2,
        False,
    )


@pytest.mark.parametrize(
    "command",
    [
        "build --junit farm.toml",
        "compile --junit a.mlir b.mlir",
        "build --write-lock --lock-file farm.toml",
        "cache export farm.toml --manifest farm.toml",
    ],
)
def test_a_file_of_another_kind_is_never_overwritten(tmp_path, home, command):
    project = write_project(tmp_path / "project", {"a": scale_by(1), "b": scale_by(2)})
    before = files_under(project)
    done = farm_command(*command.split(), cwd=project)
    assert (done.returncode, "is not overwritten" in done.stderr, files_under(project)) == (2, True, before)


@pytest.mark.parametrize(("path", "scope"), [("/bazel", "read"), ("/bazel", "admin"), ("/api", "admin")])
def test_a_servers_url_with_a_wrong_path_is_named(tmp_path, home, server, path, scope):
    token = server.token(f"{scope}-of-{path[1:]}", scope)
    done = farm_command("lookup", project_of(tmp_path, 1), "--server", server.url + path, FARM_TOKEN=token)
    assert (done.returncode, f"{server.url}{path} may need to end at the port" in done.stderr) == (2, True)


def test_a_fallback_builds_here_when_the_server_is_down(tmp_path, home):
    project, url = project_of(tmp_path, 1), f"http://127.0.0.1:{free_port()}"
    done = farm_command("build", project, "--server", url, "--fallback", "local", "-o", tmp_path / "out")
    assert (done.returncode, "on this machine instead: cannot reach" in done.stderr) == (0, True)
    shutil.rmtree(tmp_path / "out")
    assert build_counts("build", project, "--server", url, "--fallback", "local", "--cached-only") == (1, 0, 0)


def test_a_build_with_a_fallback_gives_up_on_a_frozen_server_at_any_step(tmp_path, server, monkeypatch):
    """test_cluster.py has a server that answers but cannot compile, and one without workers."""
    monkeypatch.setattr("farm.client.remote_farm.FAIL_FAST_SECONDS", 0.3)
    kernels, local = read_manifest(project_of(tmp_path, 1)), Locations(str(tmp_path), tmp_path / "unused")
    server.own.suspend()
    # A client that is still waiting by then gets an answer, and so fails this test.
    (thaw := threading.Timer(60, server.own.resume)).start()
    try:
        for step in (
            lambda remote: remote.build(kernels, print),
            lambda remote: remote.link(kernels, "farm", print),
            lambda remote: remote.wait("0" * 32),
            lambda remote: remote.blob("0" * 64),
        ):
            remote = RemoteFarm(server.url, None, local, fail_fast=True)
            with remote, pytest.raises(FarmUnavailable, match="timed out"):
                step(remote)
    finally:
        thaw.cancel()
        server.own.resume()
