"""Builds one shard with several sets of choices, as one job on the farm, and has each build checked and timed.

A trial may change many kernels at once. If it is rejected, it is halved until the candidate at fault stands alone.
"""

import dataclasses
import itertools
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm.build.delivery import build_and_deliver, describe, write_outputs
from farm.build.farm_protocol import Farm
from farm.errors import CompileError, FarmUnavailable
from farm.spec.kernels import Kernel
from farm.spec.reports import report
from farm.spec.status import JobStatus, ShardResult
from farm.tuning.device_process import DeviceProcess, Rejected
from farm.tuning.inputs import Inputs
from farm.tuning.kinds import Choices, Kind
from farm.tuning.measurements import Effort, Measurement


@dataclass(frozen=True)
class Built:
    choices: Choices
    folder: Path
    result: ShardResult

    @property
    def stale(self) -> list[str]:
        """The kernels that the compiler did not give their choices."""
        return list((self.result.metadata or {}).get("tuning", {}).get("stale", ()))


@dataclass(frozen=True)
class Tried:
    choices: Choices
    # Text says why the choices were rejected, of which there is then only one.
    outcome: Measurement | str


class Trials:
    """Making one builds the default. `scratch` is an empty folder for the built files."""

    def __init__(
        self, farm: Farm, kind: Kind, kernel: Kernel, target: str, scratch: Path, on_wait: Callable[[], None]
    ) -> None:
        self._farm, self._kind, self._kernel, self._target = farm, kind, kernel, target
        self._scratch, self._on_wait = scratch, on_wait
        self._numbers = itertools.count()
        self._device: DeviceProcess | None = None
        (self.default,) = self.build([{}])
        if failure := self.default.result.failure:
            raise CompileError(report(failure, kernel.origin))
        self.metadata = describe(self.default.result)

    def open_device(self, inputs: Inputs, patience: float) -> DeviceProcess:
        """Return the process in which `measure` will run programs. The caller closes it."""
        self._device = DeviceProcess(self._kind.runner, self.default.folder, inputs, patience)
        return self._device

    def build(self, sets: Sequence[Choices], *, is_final: bool = False) -> list[Built]:
        # A trial has a name of its own, so that `farm explain` never takes it for the kernel's last build.
        kernels = [
            dataclasses.replace(
                self._kind.with_choices(self._kernel, self._target, choices, is_final=is_final),
                name=f"{self._kernel.name[:40]} (trial {next(self._numbers)})",
            )
            for choices in sets
        ]

        def run_job() -> JobStatus:
            return self._farm.build(kernels, lambda status: self._on_wait())

        status, _ = build_and_deliver(self._farm, run_job, lambda done: write_outputs(self._farm, done, self._scratch))
        by_name = {result.kernel: result for result in status.results}
        for result in status.results:
            # Neither of these says anything of a candidate.
            if result.state == "cancelled":
                raise FarmUnavailable(f"the job {status.id} was cancelled on the server")
            if result.failure and result.failure.kind == "fault":
                raise FarmUnavailable(result.failure.message)
        pairs = zip(sets, kernels, strict=True)
        return [Built(choices, self._scratch / kernel.name, by_name[kernel.name]) for choices, kernel in pairs]

    def measure(self, base: Built, trial: Built, effort: Effort) -> Measurement | str:
        """Time a trial beside a base, or else say why it is rejected."""
        assert self._device
        if failure := trial.result.failure:
            return f"does not compile: {failure.message}"
        if trial.stale:
            return "does not fit this kernel"
        if refusal := describe(trial.result).get("launch_refusal"):
            return str(refusal)
        if (extra := _spill_bytes(describe(trial.result)) - _spill_bytes(self.metadata)) > 0:
            return f"spills {extra:,} bytes of registers"
        try:
            return self._device.compare(base.folder, trial.folder, effort)
        except Rejected as problem:
            return str(problem)

    def try_all(self, sets: Sequence[Choices], effort: Effort, goes_on: Callable[[], bool]) -> Iterator[Tried]:
        """Measure each set of choices beside the default, for as long as `goes_on` says."""
        while sets and goes_on():
            halves: list[Choices] = []
            for built in self.build(sets):
                if not goes_on():
                    return
                outcome, items = self.measure(self.default, built, effort), list(built.choices.items())
                shutil.rmtree(built.folder, ignore_errors=True)
                if isinstance(outcome, str) and len(items) > 1:
                    halves += [dict(items[: len(items) // 2]), dict(items[len(items) // 2 :])]
                else:
                    yield Tried(built.choices, outcome)
            sets = halves


def _spill_bytes(metadata: Mapping[str, Any]) -> int:
    return sum(function.get("spill_bytes") or 0 for function in metadata["device_functions"])
