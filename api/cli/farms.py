"""The farm that a command's flags name."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from farm.building import Farm
from farm.dumps import show_stages, wants_printing
from farm.kernels import Kernel
from farm.locations import locate
from farm.settings import Settings, cores
from workers.local_pool import LocalPool

Kind = TypeVar("Kind", bound=Settings)


def read_settings(kind: type[Kind], **flags: Any) -> Kind:
    """A cache that is named on the command line outranks a server that is named in the environment."""
    if flags["server"] is None and (flags["store"] or flags["db"]):
        flags["server"] = ""
    return kind.read(**flags)


@contextlib.contextmanager
def open_farm(
    server: str | None, store: str | None, db: str | None, jobs: int | None, priority: int = 0
) -> Iterator[Farm]:
    settings = read_settings(Settings, server=server, store=store, db=db)
    if settings.server:
        from farm.remote import RemoteFarm

        with RemoteFarm(settings.server, settings.plain_token, priority) as remote:
            yield remote
        return
    locations = locate(settings)
    with contextlib.closing(LocalPool(jobs or cores(), settings.limits)) as pool:
        if isinstance(locations.index, Path) and not locations.index.is_file():
            # An empty cache can only miss, so the compiler loads while SQLAlchemy does.
            pool.start()
        from farm.embedded import EmbeddedFarm

        with contextlib.closing(EmbeddedFarm(locations, pool)) as embedded:
            yield embedded


def show_debugging(kernels: Sequence[Kernel], dump_stages: Path | None = None) -> None:
    if dump_stages or wants_printing(kernels):
        with contextlib.closing(LocalPool(1, Settings.read().limits)) as pool:
            show_stages(pool, kernels, dump_stages)
