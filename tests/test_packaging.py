"""The two distributions, each in a new virtual environment that has its declared dependencies and nothing else."""

import ast
import contextlib
import io
import json
import os
import runpy
import shutil
import sys
import tarfile
import tomllib
import zipfile

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

import farm
from tests.support import ADD, ROOT, assert_same, farm_command, files_under, write_project
from tests.support.launcher import run_afresh
from tests.support.native import output_of
from tests.support.server import Server
from tests.support.weighted import X, expected, model
from tests.support.wheels import build, find_python, install_offline, link_dependencies, pip, site_of

# Only a user who has one of these reaches the code that imports it. `compression` comes with Python 3.14.
OPTIONAL = {"compression", "jax", "torch", "transformers", "triton"}
NATIVE = "kernel_farm_runtime/farm/runtime/_native.abi3.so"


@pytest.fixture(scope="module")
def full_wheel(tmp_path_factory):
    return build(ROOT, tmp_path_factory.mktemp("full"))


@pytest.fixture(scope="module")
def runtime_wheel(tmp_path_factory):
    """It is built from the sdist, which so has to hold all that it needs."""
    folder = tmp_path_factory.mktemp("runtime")
    with tarfile.open(build(ROOT / "runtime", folder, "sdist")) as sdist:
        sdist.extractall(folder / "unpacked")
    return build(*(folder / "unpacked").iterdir(), folder)


@pytest.fixture(scope="module")
def installed(full_wheel, tmp_path_factory):
    return install_offline(tmp_path_factory.mktemp("installed"), full_wheel)


@pytest.fixture(scope="module")
def runtime(runtime_wheel, tmp_path_factory):
    return install_offline(tmp_path_factory.mktemp("runtime-only"), runtime_wheel)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A model that is built into `out`, with its lock file and an input."""
    folder = write_project(tmp_path_factory.mktemp("project"), {"model": model(width=512)}, ["x86-64", "sm_80"])
    assert farm_command("build", "--write-lock", "-o", "out", cwd=folder).returncode == 0
    np.save(folder / "x.npy", X)
    return folder


def python_in(environment, script, *arguments):
    return output_of(environment / "bin/python", "-I", "-c", script, *arguments)


def check_runtime(environment, project, scratch):
    """Verify, load, save and run the built model, with the command and from Python."""
    command, options = environment / "bin/farm-runtime", {"cwd": project, "PYTHONPATH": ""}
    assert output_of(command, "fetch", "-o", "out", **options) == "out/model matches the lock file.\n"
    python_in(environment, "import farm, sys; farm.load(sys.argv[1]).save(sys.argv[2])", project / "out", scratch / "m")
    output_of(command, "run", scratch / "m", "-o", scratch / "y.npz", "x.npy", **options)
    with np.load(scratch / "y.npz") as results:
        assert_same(results["result_0"], expected(width=512))


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_every_import_is_declared_even_one_inside_a_function(installed):
    sources = [
        path for layer in ("api", "cache", "farm", "workers") for path in (site_of(installed) / layer).rglob("*.py")
    ]
    names = {name.partition(".")[0] for path in sources for name in imports_in(path)}
    script = "import importlib.util, sys; print(*(name for name in sys.argv[1:] if not importlib.util.find_spec(name)))"
    missing = output_of(installed / "bin/python", "-I", "-c", script, *names, "pytest", "tests")
    assert set(missing.split()) - OPTIONAL == {"pytest", "tests"}


def test_the_wheel_alone_builds_links_and_runs_the_first_example(installed, tmp_path, home):
    shutil.copytree(ROOT / "examples/first", tmp_path, dirs_exist_ok=True)

    def run(program, *arguments):
        return output_of(installed / "bin" / program, *arguments, cwd=tmp_path, PYTHONPATH="")

    assert "12 compiled, 0 failed" in run("farm", "build", "-o", "out", "--link", "c")
    assert "[-3. -1.  1.  3.  5.]" in run("python", "use.py", "out")
    assert "--cpu_codegen" in run("tf_to_kernel", "--help").replace("cpu-", "cpu_")


def test_the_wheel_alone_serves_a_job_and_its_dashboard_and_the_runtime_fetches(installed, runtime, project, tmp_path):
    with contextlib.closing(Server(tmp_path, command=installed / "bin/farm", PYTHONPATH="")) as server:
        job = server.client.wait(server.client.submit([{"name": "m", "source": model(width=512)}], "x86-64, sm_80"))
        pages = [server.http.get(path).status_code for path in (f"/jobs/{job.id}/shards/0", "/static/base.css")]
        assert (job.compiled, pages) == (2, [200, 200])
        fetch = ("fetch", project / "farm.lock", "-o", tmp_path / "out", "--server", server.url)
        output_of(runtime / "bin/farm-runtime", *fetch, PYTHONPATH="")
    assert files_under(tmp_path / "out") == files_under(project / "out")


def test_the_runtime_alone_runs_a_model_and_says_what_compiling_needs(runtime, project, tmp_path):
    assert {each.name.partition("-")[0] for each in site_of(runtime).glob("*.dist-info")} == {
        *("kernel_farm_runtime", "ml_dtypes", "numpy")
    }
    check_runtime(runtime, project, tmp_path)
    farm.compile(ADD, jit=True).save(tmp_path / "jit")
    for command in [
        ("python", "-I", "-c", "from farm import *; compile('')"),
        ("python", "-I", "-c", "import farm; farm.Client('localhost')"),
        ("farm-runtime", "run", tmp_path / "jit", project / "x.npy", project / "x.npy"),
        ("farm-runtime", "run", project / "model.mlir"),
    ]:
        done = run_afresh([runtime / "bin" / command[0], *command[1:]], PYTHONPATH="")
        assert (done.returncode > 0, "install kernel-farm" in done.stderr) == (True, True), done.stderr


def test_the_runtime_holds_all_that_it_imports(runtime):
    package = site_of(runtime) / "kernel_farm_runtime"
    names = {name for path in package.rglob("*.py") for name in imports_in(path)}
    ours = {name.replace(".", "/") for name in names if name.partition(".")[0] == "farm"}
    held = {str(path.relative_to(package)).partition(".")[0] for path in package.rglob("*")}
    # `farm/__init__.py` looks for these, and does without them.
    assert ours - held == {
        *("farm/client/client", "farm/compile_api", "farm/shadowed_packages", "farm/tool_caches/sharing")
    }
    others = {name.partition(".")[0] for name in names} - sys.stdlib_module_names - OPTIONAL
    assert others == {"farm", "ml_dtypes", "numpy"}


def test_the_distributions_share_no_file_and_the_full_one_wins(full_wheel, runtime_wheel, runtime, project, tmp_path):
    def where(*later):
        script = "import sys; sys.path[:0] = sys.argv[2:]; import farm; farm.load(sys.argv[1]); print(*farm.__path__)"
        return python_in(runtime, script, project / "out", tmp_path, *later).strip()

    # `pip install --target` lays a wheel out as it is packed.
    with zipfile.ZipFile(full_wheel) as full, zipfile.ZipFile(runtime_wheel) as small:
        assert not {*full.namelist()} & {*small.namelist()}
        small.extractall(tmp_path)
        assert where(ROOT) == f"{tmp_path}/kernel_farm_runtime/farm"
        # An editable install of kernel-farm has only its record here, and puts the checkout later on the path.
        full.extractall(tmp_path, [name for name in full.namelist() if ".dist-info/" in name])
        assert where(ROOT) == f"{ROOT}/farm"
        full.extractall(tmp_path, [name for name in full.namelist() if name.startswith("farm/")])
        assert where(ROOT) == f"{tmp_path}/farm"


def test_the_distributions_have_one_version_and_one_build():
    full, runtime = (tomllib.loads((folder / "pyproject.toml").read_text()) for folder in (ROOT, ROOT / "runtime"))
    assert (full["project"]["version"], full["build-system"]) == (
        runtime["project"]["version"],
        runtime["build-system"],
    )
    assert set(runtime["project"]["dependencies"]) <= set(full["project"]["dependencies"])
    assert full["build-system"]["requires"][-1] in full["project"]["optional-dependencies"]["dev"]


def check_native_module(wheel, architecture, machine):
    """Check that the wheel's module is for this machine, and needs only Python and the glibc that its tag names."""
    assert wheel.name.endswith(f"-cp310-abi3-manylinux_2_17_{architecture}.whl")
    with zipfile.ZipFile(wheel) as archive:
        module = ELFFile(io.BytesIO(archive.read(NATIVE)))
        assert sum(each.file_size for each in archive.infolist()) < 2_000_000
    needs = list(module.get_section_by_name(".gnu.version_r").iter_versions())
    versions = {tuple(map(int, each.name.removeprefix("GLIBC_").split("."))) for _, needed in needs for each in needed}
    assert (module["e_machine"], max(versions) <= (2, 17)) == (machine, True)
    # A function of a later glibc would link too, but without a version, as Python's do.
    symbols = zip(
        *(module.get_section_by_name(name).iter_symbols() for name in (".dynsym", ".gnu.version")), strict=True
    )
    unversioned = {
        symbol.name
        for symbol, version in symbols
        if (symbol["st_shndx"], symbol["st_info"]["bind"]) == ("SHN_UNDEF", "STB_GLOBAL")
        and isinstance(version["ndx"], str)
    }
    assert unversioned
    assert [name for name in unversioned if not name.startswith(("Py", "_Py"))] == []


def test_the_wheel_is_small_and_needs_only_an_old_glibc(runtime_wheel):
    check_native_module(runtime_wheel, "x86_64", "EM_X86_64")


@pytest.mark.large
def test_the_aarch64_wheel_is_built_on_any_machine(tmp_path):
    check_native_module(build(ROOT / "runtime", tmp_path, KERNEL_FARM_WHEEL_ARCH="aarch64"), "aarch64", "EM_AARCH64")


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The URL of the last commit. Any use of the system's C compiler fails."""
    output_of("git", "clone", "--quiet", "--bare", ROOT, tmp_path / "repository")
    (tmp_path / "bin").mkdir()
    for name in ("cc", "gcc", "clang", "ld", "as"):
        (tmp_path / "bin" / name).symlink_to(shutil.which("false"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    return f"git+file://{tmp_path}/repository"


@pytest.mark.large
@pytest.mark.parametrize("version", ["3.10", "3.13"])
def test_the_runtime_installs_from_git_on_old_and_new_pythons(version, repository, project, tmp_path):
    if not (python := find_python(version)):
        pytest.skip(f"there is no Python {version}")
    output_of(python, "-m", "venv", environment := tmp_path / "environment")
    url = f"{repository}#subdirectory=runtime"
    output_of(environment / "bin/pip", "install", url, cwd=tmp_path, PYTHONPATH="")
    check_runtime(environment, project, tmp_path)


@pytest.mark.large
def test_kernel_farm_installs_from_git(repository, project, tmp_path, home):
    output_of(sys.executable, "-m", "venv", "--without-pip", environment := tmp_path / "environment")
    pip(environment, "install", "--no-deps", repository)
    link_dependencies(environment)
    run = ("run", "model.mlir", "x.npy", "-o", tmp_path / "results")
    output_of(environment / "bin/farm", *run, cwd=project, PYTHONPATH="")
    assert_same(np.load(tmp_path / "results/result_0.npy"), expected(width=512))


@pytest.mark.large
def test_either_distribution_outlives_the_removal_of_the_other(full_wheel, runtime_wheel, project, tmp_path, home):
    environment = install_offline(tmp_path / "environment", full_wheel)
    pip(environment, "install", "--no-index", runtime_wheel)
    pip(environment, "uninstall", "--yes", "kernel-farm-runtime")
    python_in(environment, "import farm, sys; farm.compile(sys.argv[1])", ADD)
    pip(environment, "install", "--no-index", runtime_wheel)
    python_in(environment, "import farm, sys; farm.compile(sys.argv[1])", ADD)
    check_runtime(environment, project, tmp_path)
    pip(environment, "uninstall", "--yes", "kernel-farm")
    check_runtime(environment, project, tmp_path)


@pytest.mark.large
def test_the_pytorch_example_runs_from_the_runtime_alone_and_agrees_with_pytorch(runtime, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    built = runpy.run_path(f"{ROOT}/examples/pytorch/build.py")
    assert len(json.loads((tmp_path / "out/minilm/metadata.json").read_text())["targets"]) == 5
    printed = output_of(runtime / "bin/python", "-I", ROOT / "examples/pytorch/run.py")
    states = built["model"](built["torch"].tensor([[101, 7592, 2088, 102]])).last_hidden_state
    assert list(map(float, printed.strip("[]\n").split())) == pytest.approx(states.mean(1)[0, :4].tolist(), abs=1e-4)
