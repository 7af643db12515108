"""The wheel, in a new virtual environment that has its declared dependencies and nothing else."""

import ast
import contextlib
import csv
import importlib.metadata
import itertools
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT, scalings
from tests.support.native import output_of
from tests.support.server import Server

DEVELOPMENT = Path(sysconfig.get_path("purelib"))
# Only a user who has one of these reaches the code that imports it.
OPTIONAL = {"jax", "triton"}


def site_of(environment):
    return Path(sysconfig.get_path("purelib", "venv", {"base": environment}))


def dependencies(distribution, extras=(), seen=None):
    """Yields everything that pip would install for it, from among what the development environment has."""
    seen = set() if seen is None else seen
    for needed in map(Requirement, distribution.requires or ()):
        applies = not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if applies and needed not in seen:
            seen.add(needed)
            found = importlib.metadata.distribution(needed.name)
            assert needed.specifier.contains(found.version, prereleases=True), needed
            yield found
            yield from dependencies(found, needed.extras, seen)


def files_of(distributions):
    records = (csv.reader(each.read_text("RECORD").splitlines()) for each in distributions)
    return {row[0] for record in records for row in record if not row[0].startswith(("..", "__pycache__"))}


def link_in(declared, site):
    """Links whole folders, but only part of one that an undeclared package also installs into, such as `nvidia`."""
    wanted = files_of(declared)
    others = files_of(importlib.metadata.distributions(path=[str(DEVELOPMENT)])) - wanted
    shared = {parent for folder in {name.rpartition("/")[0] for name in others} for parent in prefixes(folder)}
    for name in {next(each for each in prefixes(name) if each not in shared) for name in wanted}:
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).symlink_to(DEVELOPMENT / name)


def prefixes(name):
    return itertools.accumulate(name.split("/"), "{}/{}".format)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    output_of(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    venv.create(folder, symlinks=True)
    pip = (sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "--python", folder / "bin/python")
    output_of(*pip, "install", "--no-index", "--no-deps", "--no-compile", *folder.glob("*.whl"), PYTHONPATH="")
    (wheel,) = importlib.metadata.distributions(path=[str(site_of(folder))])
    link_in(list(dependencies(wheel)), site_of(folder))
    return folder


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


def test_the_wheel_alone_serves_a_job_and_its_dashboard(installed, tmp_path):
    with contextlib.closing(Server(tmp_path, command=installed / "bin/farm", PYTHONPATH="")) as server:
        job = server.client.wait(server.client.submit(scalings([1]), "sm_80"))
        pages = [server.http.get(path).status_code for path in (f"/jobs/{job.id}/shards/0", "/static/base.css")]
        assert (job.compiled, pages) == (1, [200, 200])
