import contextlib
import os
import subprocess

import httpx
import psutil
import pytest

from tests.support import FARM


class Server:
    """A real `farm serve`, started from a folder that holds modules named like the product's."""

    def __init__(self, folder, prefix=()):
        self.home = folder / "server"
        for name in ("api", "cache", "workers"):
            (folder / f"{name}.py").write_text("raise SystemExit('the wrong module')")
        self.process = subprocess.Popen(
            [*prefix, FARM, "serve", "--port", "0", "--workers", "2"],
            cwd=folder,
            env={**os.environ, "FARM_HOME": str(self.home)},
            stdout=subprocess.PIPE,
            text=True,
        )
        self.url = self.process.stdout.readline().split()[2]
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60)
        self.own = psutil.Process(self.process.pid).children()[0] if prefix else psutil.Process(self.process.pid)

    def family(self):
        return self.own.children(recursive=True)

    def named(self, part):
        found = []
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                found += [process] * (part in " ".join(process.cmdline()))
        return found

    def close(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.own.terminate()
        self.process.communicate(timeout=60)
        self.http.close()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with contextlib.closing(Server(tmp_path_factory.mktemp("served"))) as running:
        yield running


@pytest.fixture
def start_server(tmp_path):
    with contextlib.ExitStack() as running:
        yield lambda *prefix: running.enter_context(contextlib.closing(Server(tmp_path, prefix)))
