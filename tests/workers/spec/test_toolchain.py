"""Which targets' toolchain digests an edit changes, and which it leaves alone."""

import dataclasses
import importlib.metadata
import re
import shutil

import pytest

from tests.support import ROOT
from workers.spec import toolchain
from workers.spec.backends import BACKENDS
from workers.spec.targets import TARGETS

BUILDS = {
    **{name: (TARGETS[name], False) for name in ("sm_80", "compute_80", "gfx942", "x86-64", "sim")},
    "emulated": (TARGETS["gfx942"], True),
}
ALL = set(BUILDS)


@pytest.fixture
def changed(monkeypatch):
    """Give a function that names the builds whose digest is not what it was when the test began."""

    def digests():
        for cached in vars(toolchain).values():
            if hasattr(cached, "cache_clear"):
                cached.cache_clear()
        return {name: toolchain.toolchain_digest(row, emulated=emulated) for name, (row, emulated) in BUILDS.items()}

    before = digests()
    yield lambda: {name for name, digest in digests().items() if digest != before[name]}
    monkeypatch.undo()
    digests()


@pytest.fixture
def workers(monkeypatch, tmp_path):
    """Make the digests read a copy of `workers/`, which a test may edit."""
    copy = shutil.copytree(ROOT / "workers", tmp_path / "workers", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(toolchain, "_WORKERS", copy)
    return copy


def append(path, text):
    with path.open("a") as file:
        file.write(text)


@pytest.mark.parametrize(
    ("package", "builds"),
    [("nvidia-nvjitlink-cu12", {"sm_80"}), ("llvmlite", ALL), ("jaxlib", ALL), ("fastapi", set())],
)
def test_a_tools_version_counts_for_the_targets_that_use_it(package, builds, changed, monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "99" if name == package else version(name))
    assert changed() == builds


@pytest.mark.parametrize(
    ("library", "builds"), [("libdevice", {"sm_80", "compute_80"}), ("ocml", {"gfx942", "emulated"})]
)
def test_a_device_librarys_contents_count(library, builds, changed, monkeypatch, tmp_path):
    (tmp_path / "patched.bc").write_bytes(toolchain.tool_path(library).read_bytes() + b"\0")
    monkeypatch.setitem(toolchain._FILES, library, (toolchain._FILES[library][0], tmp_path / "patched.bc"))
    assert changed() == builds


def test_code_counts_for_the_targets_that_use_it_and_comments_for_none(changed, workers):
    for path in (*workers.rglob("*.py"), *workers.rglob("*.ll")):
        append(path, "\n\n# A remark.\n" if path.suffix == ".py" else "\n\n; A remark.\n")
    assert changed() == set()
    for edited, builds in {
        "compiler/pipeline.py": ALL,
        "compiler/host/host.ll": ALL,
        "compiler/a_new_file.txt": ALL,
        "spec/options.py": ALL,
        "spec/hardware.py": ALL,
        "spec/backends/nvidia.py": {"sm_80", "compute_80"},
        "compiler/backends/nvidia/ptx.py": {"sm_80", "compute_80"},
        "compiler/backends/amd/hsaco.py": {"gfx942", "emulated"},
        "compiler/backends/cpu/approximations.py": {"x86-64"},
        "compiler/backends/simulator/runtime/races.ll": {"sim", "emulated"},
        "compiler/backends/emulation/stage.py": {"emulated"},
        "spec/targets.py": set(),
        "pools/ray/pool.py": set(),
    }.items():
        path = workers / edited
        before = path.read_bytes() if path.exists() else None
        append(path, "code\n")
        assert changed() == builds, edited
        path.unlink() if before is None else path.write_bytes(before)


def test_every_backend_and_the_table_of_targets_count_for_the_installation(changed, workers):
    seen = {toolchain.installation_digest()}
    for edited in ("spec/targets.py", "compiler/backends/amd/hsaco.py", "spec/links.py"):
        append(workers / edited, "code\n")
        changed()
        seen.add(toolchain.installation_digest())
    assert len(seen) == 4


def test_a_targets_own_row_counts():
    row = TARGETS["sm_80"]
    edited = dataclasses.replace(row, device=dataclasses.replace(row.device, max_dynamic_shared_memory=1))
    same, copied, other = (
        toolchain.toolchain_digest(each, emulated=False) for each in (row, dataclasses.replace(row), edited)
    )
    assert same == copied != other


@pytest.mark.parametrize("build", BUILDS)
def test_code_that_counts_imports_only_code_that_counts(build):
    target, emulated = BUILDS[build]
    files = toolchain.compiler_files(toolchain.sources_of(target, emulated=emulated))
    # These shape no artifact, or count through the target's row. Emulation is imported only when it is asked for.
    exempt = (
        "spec/targets",
        "spec/backends",
        "spec/languages",
        "spec/messages",
        "spec/links",
        "compiler/backends/emulation/stage",
    )
    for file in files:
        text = (ROOT / "workers" / file).read_text()
        assert "__doc__" not in text, file
        for module in re.findall(r"^ *(?:from|import) workers\.([\w.]+)", text, re.MULTILINE):
            path = module.replace(".", "/")
            assert path in exempt or {f"{path}.py", f"{path}/__init__.py"} & files.keys(), f"{file} imports {module}"


def test_each_backends_sources_exist():
    assert all((ROOT / "workers" / place).exists() for backend in BACKENDS.values() for place in backend.sources)
