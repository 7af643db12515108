"""Makes fork servers by forking a process that has already loaded the compiler, which outlasts a small build.

Each is a real fork server, with a process and a session of its own, and only its start differs from the product's.
Servers, the tests of the pools and the commands that `run_afresh` starts still go the product's way. Run as a program,
this is the process that holds the compiler.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import psutil

from workers.sandbox.fork_client import COMPILER, ENVIRONMENT, ForkServer

_LONGEST_REQUEST = 2**20
_FIRST_KERNEL = b"""func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
  %y = stablehlo.tanh %x : tensor<?xf32>
  return %y : tensor<?xf32>
}"""


@functools.cache
def warm_compiler():
    """Start the process that holds the compiler, and return the socket on which it takes requests."""
    requests, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with far_end:
        holder = subprocess.Popen(
            [sys.executable, "-P", __file__, str(far_end.fileno())],
            pass_fds=[far_end.fileno()],
            stdin=subprocess.DEVNULL,
            cwd="/",
            env={**os.environ, **ENVIRONMENT},
            start_new_session=True,
        )
    atexit.register(holder.wait)
    atexit.register(requests.shutdown, socket.SHUT_WR)
    return requests


def spawn_warm(server, control, requests):
    """Do as `ForkServer._spawn` does."""
    assert server._compiler == COMPILER
    reading, writing = os.pipe()
    with os.fdopen(reading) as answer:
        socket.send_fds(requests, [json.dumps({**os.environ, **ENVIRONMENT}).encode()], [control, server._log, writing])
        os.close(writing)
        return _OthersChild(int(answer.readline()))


class WarmForkServer(ForkServer):
    def _spawn(self, control):
        return spawn_warm(self, control, warm_compiler())


class _OthersChild(psutil.Process):
    """Has what `ForkServer` uses of a `Popen`."""

    def poll(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.is_running() and self.status() != psutil.STATUS_ZOMBIE:
                return None
        return 0

    def wait(self):
        while self.poll() is None:
            time.sleep(0.005)

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            super().kill()


def _hold(requests):
    gc.disable()
    compiler = importlib.import_module(COMPILER)
    compiler.prepare()
    _warm_up(compiler)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, _reap)
    while True:
        variables, descriptors, _, _ = socket.recv_fds(requests, _LONGEST_REQUEST, 3)
        if not variables:
            os._exit(0)
        if not os.fork():
            requests.close()
            _become(compiler, json.loads(variables), *descriptors)
        for each in descriptors:
            os.close(each)


def _warm_up(compiler):
    """Compile once for each backend, which loads its tools and builds its support code."""
    from workers.spec.messages import CompileRequest, SourceRequest
    from workers.spec.options import Options

    compiles = tuple(CompileRequest.of(each, Options()) for each in ("sm_80", "gfx942", "x86-64-v3", "sim"))
    compiler.pipeline.run(SourceRequest(source=_FIRST_KERNEL, compiles=compiles))
    # Each compile process needs a linker of its own.
    compiler.lld._server().communicate()
    compiler.lld._server.cache_clear()


def _reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _become(compiler, variables, control, log, answer):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    os.environ.clear()
    os.environ.update(variables)
    with os.fdopen(answer, "w") as told:
        print(os.getpid(), file=told)
    compiler.main(str(control))


if __name__ == "__main__":
    _hold(socket.socket(fileno=int(sys.argv[1])))
