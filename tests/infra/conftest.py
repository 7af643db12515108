import contextlib
import os
import shutil
import subprocess

import pytest

from tests.infra.stand_ins.containers import Host
from tests.infra.stand_ins.images import build_image
from tests.support import need_program


@pytest.fixture(scope="session")
def _may_create_containers():
    for program in ("ip", "wget", "curl"):
        need_program(program)
    if os.geteuid() or subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("only root can give containers their namespaces and users")


@pytest.fixture(scope="session")
def built_image(_may_create_containers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    yield build_image(folder)
    # pytest would keep its gigabytes for several runs.
    shutil.rmtree(folder)


@pytest.fixture
def host(_may_create_containers, tmp_path_factory, monkeypatch):
    """A machine for containers. The test runs on it too, so nothing that it starts can reach another."""
    monkeypatch.setenv("no_proxy", "*")
    with contextlib.closing(Host(tmp_path_factory.mktemp("host"))) as running, running.entered():
        yield running
