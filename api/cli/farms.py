"""The farm that a command's flags name."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from farm import settings
from farm.building import Farm
from farm.dumps import show_stages, wants_printing
from farm.kernels import Kernel
from workers.local_pool import LocalPool


def open_farm(server: str | None, store: str | None, db: str | None, jobs: int | None) -> contextlib.closing[Farm]:
    if server:
        from farm.client import RemoteFarm

        return contextlib.closing(RemoteFarm(server, settings.token()))
    from farm.embedded import EmbeddedFarm

    return contextlib.closing(EmbeddedFarm(store, db, jobs))


def show_debugging(kernels: Sequence[Kernel], dump_stages: Path | None = None) -> None:
    if dump_stages or wants_printing(kernels):
        with contextlib.closing(LocalPool(1, settings.limits())) as pool:
            show_stages(pool, kernels, dump_stages)
