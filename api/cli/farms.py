"""The farm that a command's flags name."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from farm import settings
from farm.building import Farm
from farm.dumps import show_stages, wants_printing
from farm.kernels import Kernel
from farm.locations import locate
from workers.local_pool import LocalPool


@contextlib.contextmanager
def open_farm(server: str | None, store: str | None, db: str | None, jobs: int | None) -> Iterator[Farm]:
    if server:
        from farm.client import RemoteFarm

        with RemoteFarm(server, settings.token()) as remote:
            yield remote
        return
    locations = locate(store, db)
    with contextlib.closing(LocalPool(jobs or settings.cores(), settings.limits())) as pool:
        if not locations.index.is_file():
            # An empty cache can only miss, so the compiler loads while SQLAlchemy does.
            pool.start()
        from farm.embedded import EmbeddedFarm

        with contextlib.closing(EmbeddedFarm(locations, pool)) as embedded:
            yield embedded


def show_debugging(kernels: Sequence[Kernel], dump_stages: Path | None = None) -> None:
    if dump_stages or wants_printing(kernels):
        with contextlib.closing(LocalPool(1, settings.limits())) as pool:
            show_stages(pool, kernels, dump_stages)
