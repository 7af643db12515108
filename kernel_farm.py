"""Starts the commands. `farm` is also `python -m kernel_farm`."""

import gc
import sys
from pathlib import Path


def _prepare() -> None:
    # The working folder or PYTHONPATH may hold an `api.py`, `cache.py` or `workers.py` of the user's own.
    sys.path.insert(0, str(Path(__file__).parent))
    # A command spends most of its short life importing, which makes no garbage to collect.
    gc.set_threshold(400_000)


def main() -> None:
    _prepare()
    from api.cli.head_start import head_start

    with head_start():
        from api.cli.main import run

        run()


def tf_to_kernel() -> None:
    _prepare()
    from api.cli.tf_to_kernel import run

    run()


if __name__ == "__main__":
    main()
