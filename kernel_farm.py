"""The entry points of the `farm` and `tf_to_kernel` commands. `python -m kernel_farm` is the same as `farm`.

This module imports almost nothing, so that its Ctrl-C handler is in place before the slow imports begin. The commands
themselves are in `api.cli`.
"""

import gc
import os
import signal
import sys
from collections.abc import Callable

_EXIT_INTERRUPTED = 130


def _run_command(command: Callable[[], None]) -> None:
    """Run a command so that Ctrl-C ends it with a one-line message and no traceback, even during an import."""
    interrupts: list[KeyboardInterrupt] = []

    def interrupt(*_: object) -> None:
        interrupts.append(KeyboardInterrupt())
        raise interrupts[-1]

    def say_interrupted() -> None:
        # A command may add a note to the interrupt, such as what it has left in the cache.
        print("Interrupted.", *getattr(interrupts[0], "__notes__", ()), file=sys.stderr, flush=True)

    def on_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        # Imports run many finalizers, in which Python would print the interrupt and carry on.
        if unraisable.exc_value in interrupts:
            say_interrupted()
            os._exit(_EXIT_INTERRUPTED)
        sys.__unraisablehook__(unraisable)

    # A process that was started with SIGINT ignored, as a shell's background job is, goes on ignoring it.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
    sys.unraisablehook = on_unraisable
    try:
        try:
            _prepare_for_imports()
            command()
        finally:
            # From here on, Ctrl-C ends the process at once, since nothing would catch another exception.
            if signal.getsignal(signal.SIGINT) is interrupt:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
    except BaseException:
        # A library that is being imported may turn the interrupt into an error of its own.
        if not interrupts:
            raise
        say_interrupted()
        sys.exit(_EXIT_INTERRUPTED)


def _prepare_for_imports() -> None:
    from pathlib import Path

    # The working folder or PYTHONPATH may hold an `api.py`, `cache.py` or `workers.py` of the user's own.
    sys.path.insert(0, str(Path(__file__).parent))
    # A command spends most of its short life importing, which makes no garbage to collect.
    gc.set_threshold(400_000)
    # Pydantic would search every installed package for its plugins, here and in the fork server, and import them all.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "true")


def _farm() -> None:
    from api.cli.compiler_preload import preload_compiler

    with preload_compiler():
        from api.cli.main import run

        run()


def _tf_to_kernel() -> None:
    from api.cli.tf_to_kernel import run

    run()


def main() -> None:
    _run_command(_farm)


def tf_to_kernel() -> None:
    _run_command(_tf_to_kernel)


if __name__ == "__main__":
    main()
