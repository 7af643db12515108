"""Runs a command in a fork of a process that has already imported its libraries, which is most of a short one's time.

Each command still has a process of its own, imports the product afresh, and ends as any Python program does. Run as a
program, this is that parent process: it reads a request from each line of its input, and answers with the exit code.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

LIBRARIES = ("httpx", "pydantic.main", "pydantic_settings", "sqlalchemy.dialects.sqlite", "typer")
LIMIT_SECONDS = 300


def run_afresh(command, cwd=None, **environment):
    variables = {**os.environ, **environment}
    command = list(map(str, command))
    return subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=LIMIT_SECONDS)


def run_script(command, cwd=None, **environment):
    """Like `run_afresh`, for a command whose first word is a Python script."""
    # An interpreter reads these variables only when it starts.
    if any(name.startswith("PYTHON") for name in environment):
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
    parent = subprocess.Popen(
        [sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    atexit.register(parent.communicate)
    return parent


def _serve():
    for name in LIBRARIES:
        importlib.import_module(name)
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


if __name__ == "__main__":
    _serve()
