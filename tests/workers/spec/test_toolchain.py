import importlib.metadata
import shutil

import pytest

from tests.support import ROOT
from workers.spec import toolchain

KINDS = ("cubin", "ptx", "hsaco", "cpu")


@pytest.fixture
def changed_kinds(monkeypatch):
    """Which kinds of target have another toolchain digest than when the test began."""

    def digests():
        for cached in vars(toolchain).values():
            if hasattr(cached, "cache_clear"):
                cached.cache_clear()
        return {kind: toolchain.toolchain_digest(kind) for kind in KINDS}

    before = digests()
    yield lambda: {kind for kind, digest in digests().items() if digest != before[kind]}
    monkeypatch.undo()
    digests()


@pytest.mark.parametrize(
    ("package", "kinds"),
    [("nvidia-nvjitlink-cu12", {"cubin"}), ("llvmlite", set(KINDS)), ("jaxlib", set(KINDS)), ("fastapi", set())],
)
def test_a_tools_version_counts_for_the_targets_that_use_it(package, kinds, changed_kinds, monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "99" if name == package else version(name))
    assert changed_kinds() == kinds


@pytest.mark.parametrize(("library", "kinds"), [("libdevice", {"cubin", "ptx"}), ("ocml", {"hsaco"})])
def test_a_device_librarys_contents_count(library, kinds, changed_kinds, monkeypatch, tmp_path):
    (tmp_path / "patched.bc").write_bytes(toolchain.tool_path(library).read_bytes() + b"\0")
    monkeypatch.setitem(toolchain._FILES, library, (toolchain._FILES[library][0], tmp_path / "patched.bc"))
    assert changed_kinds() == kinds


@pytest.mark.parametrize(
    ("edited", "kinds"),
    [("compiler/pipeline.py", set(KINDS)), ("compiler/host/host.ll", set(KINDS)), ("pools/ray/pool.py", set())],
)
def test_the_compilers_own_source_counts_wherever_it_lies(edited, kinds, changed_kinds, monkeypatch, tmp_path):
    monkeypatch.setattr(toolchain, "_WORKERS", shutil.copytree(ROOT / "workers", tmp_path / "workers"))
    assert changed_kinds() == set()
    with (tmp_path / "workers" / edited).open("a") as file:
        file.write("\n")
    assert changed_kinds() == kinds
