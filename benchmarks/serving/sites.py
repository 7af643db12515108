"""Starts the two servers on one folder."""

import contextlib
import getpass
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import BIN, environment, server
from tests.support.services import free_port

NGINX = Path(__file__).parents[2] / ".venv/nginx/usr/sbin/nginx"
# Like the farm, nginx is one process. It logs nothing, keeps hot files open, and writes a body only once.
_SETTINGS = """
daemon off; master_process off; user {user}; pid {scratch}/nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off; sendfile on; tcp_nopush on; keepalive_requests 100000000;
    client_max_body_size 0; client_body_buffer_size 1m;
    client_body_temp_path {scratch}/bodies; proxy_temp_path {scratch}; fastcgi_temp_path {scratch};
    uwsgi_temp_path {scratch}; scgi_temp_path {scratch};
    server {{
        listen 127.0.0.1:{port}; root {root}; dav_methods PUT; create_full_put_path on;
        location /hot/ {{ alias {root}/blobs/; open_file_cache max=1000; }}
    }}
}}
"""


class Sites(NamedTuple):
    farm: str
    nginx: str
    token: str
    farm_process: int


@contextlib.contextmanager
def serving(scratch: Path, home: Path, **settings: str) -> Iterator[Sites]:
    creating = [BIN / "farm", "token", "create", f"bench{time.time_ns()}", "--scope", "admin"]
    token = subprocess.check_output(creating, env=environment(home), text=True, stderr=subprocess.DEVNULL).strip()
    # A sweep of the store would take a core from whichever server was being measured.
    with (
        server(home, FARM_WORKERS="1", FARM_GC_INTERVAL="1d", **settings) as (url, process),
        _nginx(scratch, home) as peer,
    ):
        yield Sites(url, peer, token, process)


@contextlib.contextmanager
def _nginx(scratch: Path, root: Path) -> Iterator[str]:
    values = {"scratch": scratch, "root": root, "user": getpass.getuser(), "port": free_port()}
    (settings := scratch / "nginx.conf").write_text(_SETTINGS.format(**values))
    with subprocess.Popen([NGINX, "-e", "stderr", "-c", settings]) as process:
        try:
            time.sleep(1)
            yield f"http://127.0.0.1:{values['port']}"
        finally:
            process.terminate()
