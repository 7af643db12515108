"""Runs a command in a fork of a process that has already done its imports, which are most of a short one's time.

Each command still has a process of its own, and ends as any Python program does. If it compiles, its fork server comes
from `warm_compiler.py`. `main` is that parent process: it reads a request from each line of its input,
and answers with the exit code.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.warm_compiler import spawn_warm, warm_compiler
from workers.sandbox.fork_client import ForkServer
from workers.sandbox.launch import python_command
from workers.spec.toolchain import installation_digest

# Every command imports the first, and every build one of the next two. A command imports the rest of what it needs.
PRELOADED = ("api.cli.main", "farm.build.embedded_farm", "farm.client.remote_farm", "sqlalchemy.dialects.sqlite")
LIMIT_SECONDS = 300


def run_afresh(command, cwd=None, **environment):
    variables = {**os.environ, **environment}
    command = list(map(str, command))
    return subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=LIMIT_SECONDS)


def run_script(command, cwd=None, **environment):
    """Like `run_afresh`, for a command whose first word is a Python script."""
    # An interpreter and the dynamic linker read these variables only when a program starts.
    if any(name.startswith(("PYTHON", "LD_")) for name in environment):
        return run_afresh(command, cwd, **environment)
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as errors:
        request = [
            list(map(str, command)),
            Path(cwd or ".").absolute(),
            {**os.environ, **environment},
            [os.devnull, out.name, errors.name],
        ]
        print(json.dumps(request, default=str), file=_parent().stdin, flush=True)
        code = int(_parent().stdout.readline())
        return subprocess.CompletedProcess(command, code, out.read(), errors.read())


@functools.cache
def _parent():
    compiler = warm_compiler().fileno()
    parent = subprocess.Popen(
        python_command("tests.support.launcher", compiler),
        pass_fds=[compiler],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(parent.communicate)
    return parent


def main(compiler):
    for name in PRELOADED:
        importlib.import_module(name)
    ForkServer._spawn = functools.partialmethod(spawn_warm, requests=socket.socket(fileno=int(compiler)))
    # Each build would otherwise read and hash the compiler's files for its keys.
    installation_digest()
    # Without this, garbage collection in each child would touch, and so copy, every page of the imported modules.
    gc.freeze()
    for line in sys.stdin:
        if not (child := os.fork()):
            return _become(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    return None


def _become(command, cwd, variables, streams):
    for number, path in enumerate(streams):
        os.dup2(opened := os.open(path, os.O_RDWR | os.O_APPEND), number)
        os.close(opened)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    signal.alarm(LIMIT_SECONDS)
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")
