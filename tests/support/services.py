"""Runs a real PostgreSQL and a real MinIO on loopback, for tests and benchmarks. As a script, it finds a program."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAMS = Path(__file__).parents[2] / ".venv/programs/bin"


def find_program(name):
    debians = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    return shutil.which(name, path=os.pathsep.join(map(str, [PROGRAMS, *debians, os.environ["PATH"], "/usr/sbin"])))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def without_privileges(*command):
    """Prefix a command so that it runs as `nobody` if this is root, since PostgreSQL refuses to run as root."""
    drop = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"] if os.geteuid() == 0 else []
    return [*drop, *map(str, command)]


class Service:
    """A server with a folder and a port of its own, which it keeps when it is stopped and started."""

    stop_signal = signal.SIGKILL

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="farm-test-"))
        self.port = free_port()
        self.secret = f"secret{secrets.token_hex(8)}"
        self.process = None

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self.process = self.launch(stdout=log, stderr=log, stdin=subprocess.DEVNULL, cwd=self.folder)
        deadline = time.monotonic() + 60
        while not self.is_ready():
            assert self.process.poll() is None and time.monotonic() < deadline, (self.folder / "log").read_text()
            time.sleep(0.05)

    def stop(self):
        self.process.send_signal(self.stop_signal)
        self.process.wait()

    @contextlib.contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    def close(self):
        self.stop()
        shutil.rmtree(self.folder)


class Postgres(Service):
    # This is PostgreSQL's immediate shutdown: it writes no checkpoint, and runs crash recovery at the next start.
    stop_signal = signal.SIGQUIT

    def __init__(self, **settings):
        super().__init__()
        self.settings = settings
        self.programs = Path(find_program("initdb")).resolve().parent
        (self.folder / "password").write_text(self.secret)
        if os.geteuid() == 0:
            shutil.chown(self.folder, "nobody")
        options = ["--username=farm", "--pwfile=password", "--auth=scram-sha-256", "--no-sync", "-E", "UTF8", "data"]
        subprocess.run(
            without_privileges(self.programs / "initdb", *options),
            cwd=self.folder,
            check=True,
            stdout=subprocess.DEVNULL,
        )
        self.start()

    def launch(self, **options):
        arguments = ["-D", "data", "-h", "127.0.0.1", "-p", self.port, "-k", ""]
        arguments += [f"--{name}={value}" for name, value in self.settings.items()]
        return subprocess.Popen(without_privileges(self.programs / "postgres", *arguments), **options)

    def is_ready(self):
        import psycopg

        with contextlib.suppress(psycopg.OperationalError):
            return self.execute("SELECT 1")

    def url(self, name):
        return f"postgresql://farm:{self.secret}@127.0.0.1:{self.port}/{name}"

    def execute(self, statement, url=None):
        import psycopg

        with psycopg.connect(url or self.url("postgres"), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_database(self):
        self.execute(f"CREATE DATABASE {(name := f'farm_{secrets.token_hex(6)}')}")
        return self.url(name)


class Minio(Service):
    def __init__(self, **settings):
        import boto3

        super().__init__()
        self.settings = settings
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "farm",
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.client = boto3.client(
            "s3", "us-east-1", endpoint_url=self.endpoint, aws_access_key_id="farm", aws_secret_access_key=self.secret
        )
        self.start()

    def launch(self, **options):
        environment = {
            "HOME": str(self.folder),
            "MINIO_ROOT_USER": "farm",
            "MINIO_ROOT_PASSWORD": self.secret,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            **self.settings,
        }
        command = [find_program("minio"), "server", "--quiet", "--address", f"127.0.0.1:{self.port}", "data"]
        return subprocess.Popen([*self.wrapper(), *command], env=environment, **options)

    def wrapper(self):
        """The words to put in front of the server's command."""
        return []

    def is_ready(self):
        import httpx

        with contextlib.suppress(httpx.HTTPError):
            return httpx.get(f"{self.endpoint}/minio/health/cluster", trust_env=False, verify=False).is_success

    def new_store(self):
        self.client.create_bucket(Bucket=(bucket := f"farm-{secrets.token_hex(6)}"))
        return f"s3://{bucket}/a prefix"


if __name__ == "__main__":
    sys.exit(not find_program(sys.argv[1]))
