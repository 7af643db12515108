"""Starts helper processes that import this installation, whatever the working folder and PYTHONPATH hold."""

import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
_BOOTSTRAP = "import sys; sys.path.insert(0, sys.argv[1]); from {module} import main; main(*sys.argv[2:])"


def python_command(module: str, *arguments: object) -> list[str]:
    """Calls the module's `main` with the arguments as text."""
    return [sys.executable, "-P", "-c", _BOOTSTRAP.format(module=module), str(ROOT), *map(str, arguments)]
