"""Real tools build cold, lose their own caches, and then hit on the farm."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import blob_path, need_program, rows, sha256
from tests.support.server import Server
from tests.support.services import free_port

SOURCES = {f"unit{number}.c": f"int triple{number}(int x) {{ return 3 * x + {number}; }}\n" for number in range(3)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with contextlib.closing(Server(tmp_path_factory.mktemp("clients"))) as running:
        running.writer, running.reader = running.token("main", "cache-write"), running.token("pulls", "read")
        yield running


def run(*command, cwd, **environment):
    """Without the developer's own settings or proxies."""
    variables = {"PATH": os.environ["PATH"], "HOME": str(cwd), **environment}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def compile_all(launcher, folder, sources, **environment):
    for name, text in sources.items():
        (folder / name).write_text(text)
        (folder / name).with_suffix(".o").unlink(missing_ok=True)
        run(launcher, need_program("cc"), "-O1", "-c", name, "-o", name[:-1] + "o", cwd=folder, **environment)
    return {name: (folder / name).with_suffix(".o").read_bytes() for name in sources}


def entries_in(server, namespace):
    return rows(server.home, f"SELECT artifacts FROM entries WHERE namespace = '{namespace}'")


@pytest.mark.parametrize("layout", ["subdirs", "flat", "bazel"])
def test_ccache_hits_and_repairs_a_damaged_entry(server, tmp_path, layout):
    ccache = need_program("ccache")

    def build(token):
        url = server.url.replace("//", f"//ci:{token}@")
        # ccache allows 100 ms to connect, which a machine that is busy with other tests may not keep.
        storage = f"{url}/ccache/{layout}|layout={layout}|connect-timeout=10000"
        settings = {"CCACHE_DIR": tempfile.mkdtemp(dir=tmp_path), "CCACHE_REMOTE_STORAGE": storage}
        objects = compile_all(ccache, tmp_path, SOURCES, **settings)
        counts = dict(map(str.split, run(ccache, "--print-stats", cwd=tmp_path, **settings).stdout.splitlines()))
        return int(counts["remote_storage_hit"]), objects

    assert build(server.reader)[0] == 0
    hits, cold = build(server.writer)
    assert (hits, build(server.reader)) == (0, (3, cold))
    for (artifacts,) in entries_in(server, "ccache"):
        if (path := blob_path(server.home, json.loads(artifacts)["body"])).exists():
            path.write_bytes(bytes(path.stat().st_size))
    assert (build(server.writer), build(server.reader)) == ((0, cold), (3, cold))


def test_sccache_hits_and_is_read_only_with_a_token_that_may_only_read(server, tmp_path):
    sccache = need_program("sccache")

    def build(token, sources=SOURCES):
        settings = {
            "SCCACHE_DIR": tempfile.mkdtemp(dir=tmp_path),
            "SCCACHE_SERVER_PORT": str(free_port()),
            "SCCACHE_WEBDAV_ENDPOINT": f"{server.url}/sccache",
            "SCCACHE_WEBDAV_TOKEN": token,
        }
        run(sccache, "--start-server", cwd=tmp_path, **settings)
        try:
            objects = compile_all(sccache, tmp_path, sources, **settings)
            stats = json.loads(run(sccache, "--show-stats", "--stats-format=json", cwd=tmp_path, **settings).stdout)
        finally:
            run(sccache, "--stop-server", cwd=tmp_path, **settings)
        assert "webdav" in stats["cache_location"]
        return sum(stats["stats"]["cache_hits"]["counts"].values()), objects

    hits, cold = build(server.writer)
    held = entries_in(server, "sccache")
    hits_again, warm = build(server.reader, {**SOURCES, "new.c": "int fresh;\n"})
    assert (hits, hits_again, cold.items() < warm.items()) == (0, 3, True)
    assert entries_in(server, "sccache") == held


BAZEL_RULES = """
def _made(context):
    file = context.actions.declare_file(context.attr.name)
    tree = context.actions.declare_directory(context.attr.name + ".d")
    command = "echo said; head -c $3 /dev/urandom > $1; mkdir -p $2/inner; echo $3 > $2/inner/size; touch $2/empty"
    arguments = [file.path, tree.path, str(context.attr.bytes)]
    context.actions.run_shell(outputs = [file, tree], command = command, arguments = arguments)
    return [DefaultInfo(files = depset([file, tree]))]

made = rule(implementation = _made, attrs = {"bytes": attr.int()})
"""
BAZEL_TARGETS = """
load(":rules.bzl", "made")
platform(name = "here")
made(name = "small", bytes = 100)
made(name = "large", bytes = 9000000)
"""


@pytest.mark.large
def test_bazel_hits_and_builds_again_what_has_lost_a_file(server, tmp_path):
    bazel = need_program("bazel")
    java = Path(need_program("java")).resolve().parent.parent
    (project := tmp_path / "project").mkdir()
    (tools := tmp_path / "tools").mkdir()
    for name, text in {"MODULE.bazel": "", "rules.bzl": BAZEL_RULES, "BUILD": BAZEL_TARGETS}.items():
        (project / name).write_text(text)
    # Bazel's own tools depend on modules from a registry on the internet, and these rules need none of them.
    (tools / "MODULE.bazel").write_text('module(name = "bazel_tools")')
    offline = [
        f"--registry=file://{tools}",
        f"--override_repository=bazel_tools={tools}",
        "--repository_disable_download",
    ]
    offline += ["--host_platform=//:here", "--platforms=//:here", "--incompatible_autoload_externally="]

    def build(token, *flags):
        output = f"--output_base={tempfile.mkdtemp(dir=tmp_path)}"
        cache = [f"--remote_cache={server.url}/bazel", f"--remote_header=Authorization=Bearer {token}", *flags]
        # From a file, since conda-forge's launcher splits its arguments at spaces.
        (project / ".bazelrc").write_text("".join(f"build '{flag}'\n" for flag in (*offline, *cache)))
        said = run(bazel, output, "build", "//:small", "//:large", cwd=project, JAVA_HOME=str(java)).stderr
        assert "WARNING: Remote Cache" not in said, said
        hits = re.search(r"(\d+) remote cache hit|$", said)[1]
        return int(hits or 0), [sha256((project / "bazel-bin" / name).read_bytes()) for name in ("small", "large")]

    hits, cold = build(server.writer)
    assert (hits, build(server.reader, "--noremote_upload_local_results")) == (0, (2, cold))
    blob_path(server.home, sha256(b"100\n")).unlink()
    hits, again = build(server.writer)
    assert (hits, again[0] != cold[0], again[1]) == (1, True, cold[1])


TRITON_SCRIPT = """
import hashlib
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def double(values, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(values + offsets, 2 * tl.load(values + offsets))

triton.knobs.compilation.listener = lambda cache_hit, **rest: print(cache_hit)
source = triton.compiler.ASTSource(double, {"values": "*fp32", "BLOCK": "constexpr"}, {"BLOCK": 128})
print(hashlib.sha256(triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["cubin"]).hexdigest())
"""


@pytest.mark.large
def test_triton_hits_and_takes_an_outage_or_a_lost_file_for_a_miss(server, tmp_path):
    Path(tmp_path, "kernel.py").write_text(TRITON_SCRIPT)

    def build(token, url=server.url):
        settings = {
            "TRITON_CACHE_DIR": tempfile.mkdtemp(dir=tmp_path),
            "TRITON_CACHE_MANAGER": "triton.runtime.cache:RemoteCacheManager",
            "TRITON_REMOTE_CACHE_BACKEND": "farm.triton_cache:Backend",
        }
        done = run(sys.executable, "kernel.py", cwd=tmp_path, FARM_SERVER=url, FARM_TOKEN=token, **settings)
        return *done.stdout.split(), done.stderr.count("kernel-farm's cache")

    was_hit, cubin, warnings = build(server.reader)
    assert (was_hit, warnings, entries_in(server, "triton")) == ("False", 0, [])
    assert (build(server.writer), build(server.reader)) == (("False", cubin, 0), ("True", cubin, 0))
    assert build(server.writer, f"http://127.0.0.1:{free_port()}") == build("farm_wrong") == ("False", cubin, 1)
    blob_path(server.home, cubin).unlink()
    assert (build(server.writer), build(server.reader)) == (("False", cubin, 0), ("True", cubin, 0))
