"""Starts helper processes that import this installation, whatever the working folder and PYTHONPATH hold."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Collections during the imports would find nothing, and once frozen, the imports' pages stay shared after a fork.
_BOOTSTRAP = """import gc, sys
sys.path.insert(0, sys.argv[1])
gc.disable()
from {module} import main
gc.freeze()
gc.enable()
main(*sys.argv[2:])"""


def python_command(module: str, *arguments: object) -> list[str]:
    """Calls the module's `main` with the arguments as text."""
    return [sys.executable, "-P", "-c", _BOOTSTRAP.format(module=module), str(ROOT), *map(str, arguments)]
