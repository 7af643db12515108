"""Opens the farm that a command's flags and variables choose: a server, or an embedded one on this machine."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from api.cli.compiler_preload import take_preloaded
from cache.keys import digest_of
from cache.stores.store import blob_name
from farm.build.farm_protocol import Farm
from farm.build.stage_dumps import show_stages, wants_printing
from farm.errors import FarmUnavailable
from farm.inspection.differences import tool_changes
from farm.spec.kernels import Kernel
from farm.spec.locations import Locations, locate
from farm.spec.projects import NO_PROJECT
from farm.spec.reports import printable
from farm.spec.settings import Settings, cores
from workers.pools.local import LocalPool
from workers.spec.targets import find_target
from workers.spec.toolchain import toolchain_of

Kind = TypeVar("Kind", bound=Settings)
Outcome = TypeVar("Outcome")


def read_settings(kind: type[Kind], **flags: Any) -> Kind:
    """Read the settings. A cache that is named by a flag outranks a server that is named in the environment."""
    if flags["server"] is None and (flags["store"] or flags["db"]):
        # None would fall back on FARM_SERVER, and an empty string overrides it.
        flags["server"] = ""
    return kind.read(**flags)


@dataclass(frozen=True)
class FarmChoice:
    """Where to build, and what to do if that is a server which cannot or may not compile."""

    settings: Settings
    jobs: int | None = None
    priority: int = 0
    # With --fallback local, this machine builds if the server cannot be used.
    has_fallback: bool = False
    # With --read-only, the server supplies its hits and this machine compiles the rest.
    is_read_only: bool = False
    project: str = NO_PROJECT
    # Without this, a build's hits may come without their metadata.
    with_metadata: bool = True

    @classmethod
    def from_flags(
        cls,
        server: str | None = None,
        store: str | None = None,
        db: str | None = None,
        jobs: int | None = None,
        **more: Any,
    ) -> "FarmChoice":
        return cls(read_settings(Settings, server=server, store=store, db=db), jobs, **more)

    def open(self) -> contextlib.AbstractContextManager[Farm]:
        """Open the server if one is named, or else the embedded farm. Only `run` heeds --fallback and --read-only."""
        return self._remote() if self.settings.server else self._embedded()

    def pool(self) -> contextlib.AbstractContextManager[LocalPool]:
        """Open a pool of compile processes on this machine."""
        return contextlib.closing(LocalPool(self.jobs or cores(), self.settings.limits, take_preloaded()))

    def run(self, work: Callable[[Farm], Outcome], kernels: Sequence[Kernel]) -> Outcome:
        """Call `work` with the chosen farm. If the server fails it, a fallback calls it again with the embedded one.

        With --read-only, the server's hits for `kernels` are downloaded, and `work` gets only the embedded farm.
        """
        if self.settings.server:
            try:
                with self._remote() as remote:
                    if not self.is_read_only:
                        return work(remote)
                    _download_hits(remote, kernels)
            except FarmUnavailable as error:
                if not self.has_fallback:
                    raise
                print(f"Building on this machine instead: {printable(str(error))}", file=sys.stderr)
        with self._embedded(kernels) as embedded:
            return work(embedded)

    @contextlib.contextmanager
    def _remote(self) -> Iterator[Farm]:
        from farm.client.remote_farm import RemoteFarm

        settings = self.settings
        with RemoteFarm(
            settings.server or "",
            settings.plain_token,
            locate(settings),
            self.priority,
            fail_fast=self.has_fallback,
            project=self.project,
        ) as remote:
            yield remote

    @contextlib.contextmanager
    def _embedded(self, kernels: Sequence[Kernel] = ()) -> Iterator[Farm]:
        locations = locate(self.settings)
        with self.pool() as pool:
            if _will_parse(locations, kernels):
                # The compiler then loads while SQLAlchemy does.
                pool.start()
            from farm.build.embedded_farm import EmbeddedFarm

            with contextlib.closing(EmbeddedFarm(locations, pool, self.project, self.with_metadata)) as embedded:
                yield embedded


def _will_parse(locations: Locations, kernels: Sequence[Kernel]) -> bool:
    """Guess, without opening the index, whether the compiler is needed: the cache is empty, or a source is new."""
    if isinstance(locations.index, Path) and not os.access(locations.index, os.F_OK):
        return True
    sources = (f"{locations.store}/{blob_name(digest_of(kernel.source))}" for kernel in kernels)
    return "://" not in locations.store and not all(os.access(source, os.F_OK) for source in sources)


def _download_hits(remote: Farm, kernels: Sequence[Kernel]) -> None:
    """Copy the server's hits into the local cache, except those from another toolchain, whose keys would not match."""
    usable, differences = [], set()
    for result in remote.look_up(kernels, with_metadata=True).results:
        if result.metadata and result.target:
            emulated, language = bool(result.metadata["options"].get("emulate")), result.metadata.get("language", "")
            ours = toolchain_of(find_target(result.target), emulated=emulated, language=language)
            changes = tool_changes(result.metadata["toolchain"], ours)
            differences |= {change.name or "" for change in changes}
            if not changes:
                usable.append(result)
    if differences:
        tools = printable(", ".join(sorted(differences)))
        print(f"Compiling some of the server's hits again, since it has another {tools}.", file=sys.stderr)
    remote.fetch(usable)


def show_debugging(kernels: Sequence[Kernel], dump_stages: Path | None = None) -> None:
    """Compile the kernels again here, if flags such as --dump-stages or --print-ptx ask to see their IR."""
    if dump_stages or wants_printing(kernels):
        with contextlib.closing(LocalPool(1, Settings.read().limits)) as pool:
            show_stages(pool, kernels, dump_stages)
