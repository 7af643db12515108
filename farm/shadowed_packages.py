"""Lets a program use `farm` although it has a `cache` or `workers` module of its own."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from farm.fork_locks import IMPORTING

_ROOT = Path(__file__).parent.parent
_LAYERS = ("cache", "workers")
# Our modules of those names, while the user's stand in their place.
_ours: dict[str, ModuleType] = {}


def _is_foreign(name: str) -> bool:
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    elif spec := importlib.util.find_spec(name):
        origin = spec.origin
    else:
        return False
    return origin is None or Path(origin).resolve() != (_ROOT / name / "__init__.py").resolve()


@contextlib.contextmanager
def own_packages() -> Iterator[None]:
    """While it lasts, those names import this installation's packages. Afterwards they are the user's again.

    So the modules that are imported under it must import all that they need of the two packages at once.
    """
    with IMPORTING, _unshadowed():
        yield


@contextlib.contextmanager
def _unshadowed() -> Iterator[None]:
    shadowed = [name for name in _LAYERS if _is_foreign(name)]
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
