"""What the tuner must know of a kind of source: what its candidates are, and how to build it with some of them.

To add a kind, such as another language:

1. Write a `Kind`, and return it from `kind_of`. A source that is one device function has one `Tunable`. List its
   configurations in `others`, or as `knobs` if they are a product of choices, which is searched a knob at a time.
2. Name a `Run` as its `runner`, if `ProgramRun` cannot call what it builds. See `runs.py`.
3. Make a build heed the winners. `TuningFile.applied_to` gives them to a shard as the option `tuning`, which a language
   sees only if it lists that among its `options`. A build must take only a configuration that would have been listed,
   and name the entries in the metadata's `tuning.applied` and `tuning.stale`.

The tuner does the rest: the jobs, spills, deadlines, the check of values, the statistics, the journal and the file.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

from farm.frontends.triton.candidates import Candidates
from farm.frontends.triton.front_end import TritonKernel
from farm.project.tuning_file import tuned_options
from farm.runtime import machine
from farm.spec.kernels import Kernel
from workers.spec.languages.triton import Triton
from workers.spec.targets import TARGETS
from workers.spec.tuning import Config, Tunable

# This gives a configuration to some of a program's kernels, by their names. The others have their defaults.
Choices = Mapping[str, Config]


class Kind(Protocol):
    # This is MODULE:NAME of the `Run` that the child process uses.
    runner: str

    def refusal(self, kernel: Kernel, target: str) -> str | None:
        """Say why this shard cannot be tuned on this machine, if that is plain before it is built."""

    def with_choices(self, kernel: Kernel, target: str, choices: Choices, *, is_final: bool) -> Kernel:
        """Return the kernel to build, with this one target. Unless `is_final`, it may carry what only tuning needs."""

    def tunables(self, kernel: Kernel, metadata: Mapping[str, Any]) -> list[Tunable]:
        """List what can be tuned, given the metadata of a build that has no choices and is not final."""

    def uses_fewer_cores(self, tunable: Tunable, config: Config) -> bool:
        """Whether a configuration leaves cores idle that the default uses. On a busy machine that only seems faster."""


class ScheduledKernels:
    """A program that our own compiler fuses into kernels. The candidates are those that its schedules offer."""

    runner = "farm.tuning.runs:ProgramRun"

    def refusal(self, kernel: Kernel, target: str) -> str | None:
        if language := kernel.shards[target].language_name:
            return f"a source in the language '{language}' has no candidates"
        if kernel.shards[target].is_jit:
            return "a JIT kernel has no code until it is called: tune it with `argument_shapes` in place of `jit`"
        if TARGETS[target].cpu:
            return None if target in machine.cpu_targets() else "this CPU cannot run it"
        return None if TARGETS[target].core else "the simulator's speed says nothing of a GPU's"

    def with_choices(self, kernel: Kernel, target: str, choices: Choices, *, is_final: bool) -> Kernel:
        changes = {"for_tuning": not is_final, "emulate": False, "embed_memref_prints": False}
        options = tuned_options(kernel.shards[target], choices).model_copy(update=changes)
        return dataclasses.replace(kernel, shards={target: options})

    def tunables(self, kernel: Kernel, metadata: Mapping[str, Any]) -> list[Tunable]:
        return [Tunable.model_validate(each) for each in metadata["candidates"]]

    def uses_fewer_cores(self, tunable: Tunable, config: Config) -> bool:
        return "grain" in config and float(config["grain"]) > float(tunable.default.get("grain", "inf"))


class TritonFunction:
    """One function in Triton. The candidates are the manifest's, and the client makes the IR of each that is tried."""

    runner = "farm.tuning.triton_run:TritonRun"

    def refusal(self, kernel: Kernel, target: str) -> str | None:
        settings, candidates = _triton_parts(kernel, target)
        # A function that has an error is tried all the same, so that the error is reported.
        return None if candidates or settings.error else "a Triton function needs `candidates` and a `grid`"

    def with_choices(self, kernel: Kernel, target: str, choices: Choices, *, is_final: bool) -> Kernel:
        assert kernel.client_side
        options = tuned_options(kernel.shards[target], choices).model_copy(update={"emulate": False})
        return kernel.client_side.with_tuning(dataclasses.replace(kernel, shards={target: options}))

    def tunables(self, kernel: Kernel, metadata: Mapping[str, Any]) -> list[Tunable]:
        settings, candidates = _triton_parts(kernel, metadata["target"])
        assert candidates
        shapes = ("x".join(map(str, each)) for each in settings.examples.values() if isinstance(each, tuple))
        return [candidates.tunable(settings.function, ", ".join(shapes))]

    def uses_fewer_cores(self, tunable: Tunable, config: Config) -> bool:
        return False


def _triton_parts(kernel: Kernel, target: str) -> tuple[Triton, Candidates | None]:
    settings, side = kernel.shards[target].language, kernel.client_side
    assert isinstance(settings, Triton) and isinstance(side, TritonKernel)
    return settings, side.candidates(target)


def kind_of(kernel: Kernel, target: str) -> Kind:
    return TritonFunction() if isinstance(kernel.client_side, TritonKernel) else ScheduledKernels()
