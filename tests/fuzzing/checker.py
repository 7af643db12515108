"""Runs comparisons in a child process, since wrong machine code can crash or hang the process that calls it."""

import gc
import multiprocessing
import os
import signal

from tests.fuzzing.comparison import REFERENCE, Failure, Verdict, compare

_DEADLINE_SECONDS = 180
# JAX's caches and the loaded libraries grow with each program, so a child is replaced after this many.
_PROGRAMS_PER_CHILD = 400


class Checker:
    def __init__(self, home):
        """`home` is the folder for the farm's cache."""
        self._home = home
        self._child = self._pipe = None
        self._served = 0

    def check(self, program, targets):
        """Give each target's `Failure` or None. If XLA cannot run the program, give its reason alone."""
        outcomes = {}
        while pending := [target for target in targets if target not in outcomes]:
            self._send(program, pending)
            if failure := self._receive():
                return {REFERENCE: failure}
            for target in pending:
                outcomes[target] = self._receive()
                if not self._child:
                    break
        return outcomes

    def close(self, patience=10):
        if self._child:
            self._pipe.close()
            self._child.join(patience)
            self._child.kill()
            self._child.join()
            self._child = None

    def _send(self, program, targets):
        if self._served >= _PROGRAMS_PER_CHILD:
            self.close()
        if not self._child:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._child, self._served = context.Process(target=_serve, args=(theirs, self._home), daemon=True), 0
            self._child.start()
            theirs.close()
        self._served += 1
        self._pipe.send((program, targets))

    def _receive(self):
        if not self._pipe.poll(_DEADLINE_SECONDS):
            self.close(patience=0)
            return Failure(Verdict.CRASHED, f"no answer in {_DEADLINE_SECONDS} s")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            child = self._child
            self.close()
            reason = signal.strsignal(-child.exitcode) if child.exitcode < 0 else f"exit status {child.exitcode}"
            return Failure(Verdict.CRASHED, f"the process ended: {reason}")


def _serve(pipe, home):
    # No program reaches the developer's own cache or server.
    for name in [name for name in os.environ if name.startswith("FARM_")]:
        del os.environ[name]
    os.environ["FARM_HOME"] = home
    gc.freeze()
    gc.set_threshold(20_000)
    while True:
        try:
            program, targets = pipe.recv()
        except EOFError:
            return
        for outcome in compare(program, targets):
            pipe.send(outcome)
