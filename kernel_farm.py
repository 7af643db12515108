"""Starts the `farm` command, also as `python -m kernel_farm`."""

import sys
from pathlib import Path


def main() -> None:
    # The working folder or PYTHONPATH may hold an `api.py`, `cache.py` or `workers.py` of the user's own.
    sys.path.insert(0, str(Path(__file__).parent))
    from api.cli.main import run

    run()


if __name__ == "__main__":
    main()
