"""The steps of `farm build` and `farm compile`, from a list of kernels to files and a summary:

build -> --check -> --locked -> write -o -> --link -> --dump-stages -> --junit -> summary
"""

import functools
import json
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from api.cli.farm_choice import FarmChoice, show_debugging
from api.cli.linking import check_linkable, link_built
from api.cli.model_lines import built_models
from api.cli.output import counted
from api.cli.progress import counts, progress_bar, report_failures
from api.cli.tuning_lines import stale_lines
from farm.build.delivery import build_and_deliver, fill_own_caches, write_outputs
from farm.build.farm_protocol import Farm
from farm.ci.cached_only import build_from_cache
from farm.ci.lock_file import Lock
from farm.errors import UsageError
from farm.project.partition_folder import PartitionFiles
from farm.spec.kernels import Kernel
from farm.spec.status import JobStatus

_NOT_PRINTED: dict[str, Any] = {"next_offset": True, "kernels_left": True, "results": {"__all__": {"metadata"}}}


@dataclass(frozen=True)
class Build:
    """A build as its flags describe it. `run` does every step, and `build_on` only those that need a farm."""

    kernels: Sequence[Kernel]
    farm_choice: FarmChoice
    output: Path | None = None
    is_cached_only: bool = False
    # With --check, everything is compiled again here and the bytes are compared.
    is_recompiled: bool = False
    lock: Lock | None = None
    # Some kernels may be clusters of a partitioned graph. These are the rest of each graph, which is written beside
    # them.
    graphs: Sequence[PartitionFiles] = ()
    link: Path | None = None
    # The caller writes a lock file from the status, which must then have the metadata.
    is_for_lock: bool = False

    def build_on(self, farm: Farm) -> tuple[JobStatus, JobStatus | None]:
        """Build, verify, write and link. Return the status of the shards' job, and that of the links' job if any."""
        build = functools.partial(build_from_cache, farm) if self.is_cached_only else farm.build

        def deliver(status: JobStatus) -> None:
            """Verify and write the results. If a blob turns out to be lost, this is called again after a new build."""
            # The checks come first, so that no file is written for a shard that fails either one.
            if self.is_recompiled:
                from farm.ci.rebuild_check import check_by_recompiling

                with self.farm_choice.pool() as pool:
                    check_by_recompiling(farm, self.kernels, status, pool, on_progress)
            if self.lock:
                self.lock.verify(status)
            fill_own_caches(farm, self.kernels, status)
            if self.output:
                write_outputs(farm, status, self.output)
                for graph in self.graphs:
                    graph.write(self.output, {kernel.name for kernel in self.kernels})

        if self.output:
            self.output.mkdir(parents=True, exist_ok=True)
            for graph in self.graphs:
                graph.check_writable(self.output)
        try:
            with progress_bar() as on_progress:
                status, _ = build_and_deliver(farm, lambda: build(self.kernels, on_progress), deliver)
                report_failures(status.results, self.kernels)
                if not self.link:
                    return status, None
                return status, link_built(farm, self.kernels, status, self.link, on_progress, self.output)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note("What had finished is in the cache.")
            raise

    def run(self, dumps: Path | None, junit: Path | None, as_json: bool) -> JobStatus:
        """Run the whole build and print its outcome. The state that is returned covers the links too."""
        if self.link and self.is_cached_only:
            raise UsageError("--link may have to compile, which --cached-only forbids: give one of them")
        if self.link:
            check_linkable(self.kernels, self.link)
        started = time.monotonic()
        is_tuned = any(options.tuning for kernel in self.kernels for options in kernel.shards.values())
        needs_metadata = is_tuned or bool(self.output or self.link or self.is_recompiled or self.is_for_lock)
        needs_metadata |= any(kernel.client_side for kernel in self.kernels)
        farm_choice = replace(self.farm_choice, with_metadata=needs_metadata)
        status, links = farm_choice.run(self.build_on, self.kernels)
        for line in stale_lines(status.results):
            print(f"warning: {line}", file=sys.stderr)
        show_debugging(self.kernels, dumps)
        seconds = time.monotonic() - started
        if links and status.state == "succeeded":
            status.state = links.state
        if junit:
            from farm.ci.junit import write_junit

            write_junit(junit, status, seconds)
        print(_as_json(status, links, seconds) if as_json else self._summary(status, links, seconds))
        return status

    def _summary(self, status: JobStatus, links: JobStatus | None, seconds: float) -> str:
        sentences = [f"{counted(status.shards, 'shard')} in {seconds:.1f} s: {counts(status)}."]
        if status.state == "succeeded":
            if self.is_recompiled:
                sentences.append("Compiling again gave the same bytes.")
            if self.lock:
                sentences.append("All match the lock file.")
        if status.failed < status.shards and (self.output or not self.link):
            sentences.append(f"Files are in {self.output}." if self.output else "Give -o DIR to write the files.")
        if links:
            sentences.append(f"{counted(links.shards, 'link')} in {self.link}: {counts(links, 'linked')}.")
        return "\n".join([*built_models(status.results), " ".join(sentences)])


def _as_json(status: JobStatus, links: JobStatus | None, seconds: float) -> str:
    def fields(job: JobStatus) -> dict[str, Any]:
        return job.model_dump(mode="json", exclude=_NOT_PRINTED)

    return json.dumps({**fields(status), **({"links": fields(links)} if links else {}), "seconds": round(seconds, 3)})
