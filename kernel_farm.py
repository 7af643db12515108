"""Starts the commands. `farm` is also `python -m kernel_farm`."""

import gc
import os
import signal
import sys
from collections.abc import Callable

_INTERRUPTED = 130


def _start(command: Callable[[], None]) -> None:
    """Runs a command so that Ctrl-C ends it with a message, wherever it lands."""
    interrupts: list[KeyboardInterrupt] = []

    def interrupt(*_: object) -> None:
        interrupts.append(KeyboardInterrupt())
        raise interrupts[-1]

    def say_interrupted() -> None:
        print("Interrupted.", *getattr(interrupts[0], "__notes__", ()), file=sys.stderr, flush=True)

    def on_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        # Imports run many finalizers, in which Python would print the interrupt and carry on.
        if unraisable.exc_value in interrupts:
            say_interrupted()
            os._exit(_INTERRUPTED)
        sys.__unraisablehook__(unraisable)

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
    sys.unraisablehook = on_unraisable
    try:
        try:
            _prepare()
            command()
        finally:
            if signal.getsignal(signal.SIGINT) is interrupt:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
    except BaseException:
        # A library that is being imported may turn the interrupt into an error of its own.
        if not interrupts:
            raise
        say_interrupted()
        sys.exit(_INTERRUPTED)


def _prepare() -> None:
    from pathlib import Path

    # The working folder or PYTHONPATH may hold an `api.py`, `cache.py` or `workers.py` of the user's own.
    sys.path.insert(0, str(Path(__file__).parent))
    # A command spends most of its short life importing, which makes no garbage to collect.
    gc.set_threshold(400_000)


def _farm() -> None:
    from api.cli.compiler_preload import preload_compiler

    with preload_compiler():
        from api.cli.main import run

        run()


def _tf_to_kernel() -> None:
    from api.cli.tf_to_kernel import run

    run()


def main() -> None:
    _start(_farm)


def tf_to_kernel() -> None:
    _start(_tf_to_kernel)


if __name__ == "__main__":
    main()
