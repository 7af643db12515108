"""Builds the command line of a helper process that imports this installation, whatever PYTHONPATH holds."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Garbage collection during the imports would find nothing. Freezing what they made keeps its pages shared after a fork.
_BOOTSTRAP = """import gc, sys
sys.path.insert(0, sys.argv[1])
gc.disable()
from {module} import main
gc.freeze()
gc.enable()
main(*sys.argv[2:])"""


def python_command(module: str, *arguments: object) -> list[str]:
    """Return a command that calls the module's `main` in a new interpreter, with the arguments as strings."""
    return [sys.executable, "-P", "-c", _BOOTSTRAP.format(module=module), str(ROOT), *map(str, arguments)]
