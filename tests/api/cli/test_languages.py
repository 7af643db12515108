"""A project in CUDA C++ through the commands, here and on a server."""

import contextlib
import importlib.metadata
import json
import shutil

import httpx
import pytest

import farm
from farm.build.embedded_farm import EmbeddedFarm
from farm.project.manifest import read_manifest
from farm.spec.locations import Locations
from tests.support import ADD, build_counts, farm_command, sha256
from tests.support.cuda import storing, write_files
from tests.support.native import cuobjdump
from workers.languages import pipeline
from workers.pools.local import LocalPool
from workers.spec import toolchain
from workers.spec.messages import CompileRequest, Limits, SourceRequest
from workers.spec.options import Options
from workers.spec.targets import TARGETS

FILES = {
    "farm.toml": 'project = "p"\ntargets = "sm_80,sm_90"\n[[kernel]]\nsource = "k.cu"\ndefines.FAST = [0, 1]\n',
    "k.cu": storing("VALUE", "#if FAST", '#include "fast.h"', "#else", '#include "slow.h"', "#endif"),
    "fast.h": "#define VALUE 1\n",
    "slow.h": "#define VALUE 2\n",
}


@pytest.fixture
def project(tmp_path):
    return write_files(tmp_path / "project", FILES)


def test_an_edit_rebuilds_and_fails_only_the_users_of_its_header(project, tmp_path, home):
    out, linked = tmp_path / "out", tmp_path / "linked"
    assert build_counts("build", project, "-o", out, "--link", linked, "--write-lock") == (0, 4, 0)
    listed = json.loads((linked / "link.json").read_text())["kernels"]["k-FAST=1"]
    assert cuobjdump("-lelf", linked / listed["files"]["fatbin"]).count(".cubin") == 2
    assert listed["device_functions"]["sm_90"][0]["name"] == "_Z5storePi"

    moved = shutil.copytree(project, tmp_path / "elsewhere")
    assert build_counts("build", moved, "--locked", "--cached-only") == (4, 0, 0)
    (moved / "fast.h").write_text("#define VALUE 3\n")
    explained = farm_command("explain", moved).stdout
    assert "the file fast.h differs" in explained and "+#define VALUE 3" in explained and "FAST=0" not in explained
    assert build_counts("build", moved, "-t", "sm_80", "-o", out) == (1, 1, 0)
    # The other target's cubin is from before the edit, where there was one.
    assert [(out / name / "sm_90.cubin").exists() for name in ("k-FAST=0", "k-FAST=1")] == [True, False]

    (moved / "slow.h").write_text("\nint @;\n")
    done = farm_command("build", moved, "-t", "sm_80")
    assert f"{moved}/slow.h:2:5: error" in done.stderr and "1 cached, 0 compiled, 1 failed" in done.stdout


def test_an_unchanged_build_starts_no_compiler(project, tmp_path):
    locations, kernels = (
        Locations(str(tmp_path / "store"), tmp_path / "index.sqlite"),
        read_manifest(project, ["sm_80"]),
    )
    with contextlib.closing(LocalPool(1, Limits())) as pool, contextlib.closing(EmbeddedFarm(locations, pool)) as built:
        assert built.build(kernels, print).compiled == 2
        # A pool that is closed can start nothing.
        pool.close()
        assert built.build(kernels, print).hits == 2


@pytest.mark.large
def test_the_other_commands_take_it(project, tmp_path, home):
    flags = ["-t", "sm_80,compute_90", "-DFAST=0", "-DFAST=1", "-I", project, "--cuda-flag=-lineinfo"]
    assert build_counts("compile", project / "k.cu", *flags, "--check", "--dump-stages", tmp_path / "ir") == (0, 4, 0)
    assert ".entry _Z5storePi" in (tmp_path / "ir/k-FAST=1/sm_80/00-ptx.ptx").read_text()
    assert build_counts("build", project, "--link", tmp_path / "linked", "-o", tmp_path / "out") == (0, 4, 0)
    assert farm_command("cache", "export", tmp_path / "all.zip", "--manifest", project).returncode == 0
    assert farm_command("cache", "gc", "--max-size", "1", "--grace", "0s").returncode == 0
    assert build_counts("build", project, "--cached-only") == (0, 0, 4)
    assert farm_command("cache", "import", tmp_path / "all.zip").returncode == 0
    assert build_counts("build", project, "--cached-only") == (4, 0, 0)
    assert "no host code" in farm_command("run", tmp_path / "out/k-FAST=0", "-t", "sm_80").stderr
    assert "only for NVIDIA GPUs" in farm_command("compile", project / "k.cu").stderr


@pytest.mark.large
def test_a_server_builds_links_and_shows_it(project, server, tmp_path, home):
    assert build_counts("build", project, "--server", server.url, "--link", tmp_path / "linked") == (0, 4, 0)
    assert len(list((tmp_path / "linked").glob("*.fatbin"))) == 2
    (project / "fast.h").write_text("\nint broken @;\n")
    explained = farm_command("explain", project, "--server", server.url).stdout
    assert "the file fast.h differs" in explained and "+int broken @;" in explained
    with farm.Client(server.url) as client:
        kernel = {"name": "k", "source": project / "k.cu", "options": {"defines": {"FAST": [0, 1]}}}
        job = client.wait(client.submit([kernel], "sm_80"))
        link = client.wait(client.submit_links([kernel | {"options": {"defines": {"FAST": 0}}}], "sm_80,sm_86"))
    assert [(each.state, each.failure and each.failure.file) for each in job.results] == [
        ("hit", None),
        ("failed", "fast.h"),
    ]
    with httpx.Client(base_url=server.url, timeout=120) as http:
        for page, text in {
            f"/jobs/{job.id}/shards/0": "slow.h",
            f"/jobs/{job.id}/shards/0/stages/source": "VALUE",
            f"/jobs/{job.id}/shards/0/stages/ptx": "_Z5storePi",
            f"/jobs/{job.id}/shards/1": "broken",
            f"/jobs/{job.id}": "k-FAST=1",
            f"/jobs/{link.id}/shards/0": "fatbin",
            f"/cache/{job.results[0].key}": "CUDA C++",
        }.items():
            assert text in http.get(page).raise_for_status().text, page

        header = b"#define VALUE 9\n"
        language = {"name": "cuda", "defines": {"FAST": 1}, "files": {"fast.h": sha256(header)}}
        body = {
            "kernels": [{"name": "k", "source": FILES["k.cu"], "options": {"language": language}}],
            "targets": ["sm_80", "gfx942"],
        }
        assert "PUT /v1/blobs" in http.post("/v1/jobs", json=body).text
        http.put(f"/v1/blobs/{sha256(header)}", content=header).raise_for_status()
        with farm.Client(server.url) as client:
            built, refused = client.wait(http.post("/v1/jobs", json=body).json()["id"]).results
        assert built.state == "compiled" and "only for NVIDIA GPUs" in refused.error
        for wrong in (
            {"files": {"../x.h": "0" * 64}},
            {"path": "/k.cu"},
            {"include_dirs": ["/usr"]},
            {"flags": ["-I/"]},
            {"x": 1},
        ):
            body["kernels"][0]["options"]["language"] = {"name": "cuda", **wrong}
            assert http.post("/v1/jobs", json=body).status_code == 422, wrong


@pytest.fixture
def uninstall(monkeypatch):
    """Give a function that hides NVRTC's package from this process."""
    distributions = importlib.metadata.distributions

    def forget():
        for cached in vars(toolchain).values():
            getattr(cached, "cache_clear", int)()

    def uninstall():
        monkeypatch.setattr(
            importlib.metadata, "distributions", lambda name: [] if "nvrtc" in name else distributions(name=name)
        )
        forget()

    yield uninstall
    monkeypatch.undo()
    forget()


def test_a_machine_without_the_extra_fails_only_the_shards_that_need_it(uninstall):
    wanted = CompileRequest.of("sm_80", Options(language="cuda"))
    before = toolchain.toolchain_digest(TARGETS["sm_80"], emulated=False), toolchain.installation_digest()
    uninstall()
    assert before == (toolchain.toolchain_digest(TARGETS["sm_80"], emulated=False), toolchain.installation_digest())
    (outcome,) = pipeline.run(SourceRequest(source=storing(1).encode(), compiles=(wanted,)), print)
    assert outcome.failure.kind == "fault" and "the worker cannot compile CUDA C++" in outcome.failure.message
    with pytest.raises(farm.CompileError, match=r"(?s)lacks nvidia-cuda-nvrtc-cu12.*kernel-farm\[cuda\]"):
        farm.compile(storing(1), "sm_80", language="cuda")
    assert farm.compile(ADD, "sm_80").device_binary
