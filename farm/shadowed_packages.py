"""Lets a program use `farm` although its own `cache` or `workers` module shadows our top-level package of that name."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from farm.fork_locks import IMPORTING

_ROOT = Path(__file__).parent.parent
_PACKAGES = ("cache", "workers")
# Our modules of those names wait here while the user's are in `sys.modules`.
_ours: dict[str, ModuleType] = {}


def _is_foreign(name: str) -> bool:
    """Return whether importing this name would give something other than our package."""
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    elif spec := importlib.util.find_spec(name):
        origin = spec.origin
    else:
        return False
    return origin is None or Path(origin).resolve() != (_ROOT / name / "__init__.py").resolve()


@contextlib.contextmanager
def own_packages() -> Iterator[None]:
    """Within the block, make `cache` and `workers` import our packages. Afterwards they are the user's again.

    So a module that is imported in the block must import all that it needs of those two at its top, not in a function.
    """
    with IMPORTING, _unshadowed():
        yield


@contextlib.contextmanager
def _unshadowed() -> Iterator[None]:
    shadowed = [name for name in _PACKAGES if _is_foreign(name)]
    if not shadowed:
        yield
        return

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in shadowed}

    theirs = take_out()
    sys.modules.update(_ours)
    sys.path.insert(0, str(_ROOT))
    try:
        yield
    finally:
        sys.path.remove(str(_ROOT))
        _ours.update(take_out())
        sys.modules.update(theirs)
