"""Runs and times the stages for all the targets of one source, and does each distinct piece of work only once.

    parse ... loops -+- schedule - gpu - lowlevel - amend - llvm -+- ptx - device     sm_80
                     |                                            +- ptx - device     sm_90
                     +- schedule - gpu - lowlevel - amend - llvm --- device           gfx90a

A chain is the list of steps for one target. A stage that raises gives a `Failure` as its result, which ends the chains
that needed it and no others. A `MemoryError` is the exception: it leaves `Runner.run`, and so ends them all.
"""

import functools
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from workers.compiler.failures import failure_of
from workers.compiler.stages import Input, Stage
from workers.spec.messages import Failure

# This is told which stage is starting, and the indices of the chains that wait on it, so that a crash fails only those.
Announce = Callable[[str, list[int]], None]


@dataclass(frozen=True)
class Step:
    """A stage in one target's chain. With no inputs, it takes the source's bytes."""

    stage: Stage
    settings: Hashable = None
    inputs: tuple[Input, ...] = ()

    def run(self, source: bytes, earlier: Sequence[object]) -> object:
        """Run the stage on the results of the stages that `inputs` names."""
        picked = [each.pick(value) if each.pick else value for each, value in zip(self.inputs, earlier, strict=True)]
        arguments = picked or [source]
        return self.stage.run(*arguments) if self.settings is None else self.stage.run(*arguments, self.settings)


@dataclass(eq=False)
class Result:
    """What one run of a stage gave. The chains that share the run hold the same object."""

    step: Step
    inputs: tuple["Result", ...]
    # This is what the stage returned, or a `Failure` if it raised.
    value: Any = None
    # This is the wall time of the whole run, which each chain that shares it reports in full.
    seconds: float = 0
    # This is an earlier result of the stage with an equal fingerprint, which later stages take in this one's place.
    duplicate_of: "Result | None" = None

    @functools.cached_property
    def fingerprint(self) -> object:
        assert self.step.stage.fingerprint
        return self.step.stage.fingerprint(self.value)


class Runner:
    """Holds the results for one source, so a later call of `run` reuses those of an earlier one."""

    def __init__(self, source: bytes, announce: Announce, *, is_user_source: bool = True) -> None:
        """`source` is what a step with no inputs takes. If it is a piece of a model, no failure has a position."""
        self._is_user_source = is_user_source
        self._source = source
        self._announce = announce
        self._results: dict[Hashable, Result] = {}

    def run(self, chains: Sequence[Sequence[Step]]) -> list[dict[str, Result]]:
        """Return each chain's results by the stages' names, in order, up to and including its first failure."""
        done: list[dict[str, Result]] = [{} for _ in chains]
        # This holds the key of the next step of each chain that is not finished.
        waiting = {index: _key(chain[0], {}) for index, chain in enumerate(chains) if chain}
        while waiting:
            # The chain with the most left to do goes first, so that all that need a step are waiting when it runs.
            leader = max(waiting, key=lambda index: len(chains[index]) - len(done[index]))
            key, step = waiting[leader], chains[leader][len(done[leader])]
            sharing = [index for index, other in waiting.items() if other == key]
            if key not in self._results:
                self._announce(step.stage.name, sharing)
                self._results[key] = self._run_step(step, _inputs(step, done[leader]))
            for index in sharing:
                chain, results = chains[index], done[index]
                results[step.stage.name] = result = self._results[key]
                if isinstance(result.value, Failure) or len(results) == len(chain):
                    del waiting[index]
                else:
                    waiting[index] = _key(chain[len(results)], results)
        return done

    def _run_step(self, step: Step, inputs: tuple[Result, ...]) -> Result:
        result, started = Result(step, inputs), time.perf_counter()
        try:
            result.value = step.run(self._source, [each.value for each in inputs])
        except Exception as error:
            replay = functools.partial(_replay, result) if self._is_user_source else None
            result.value = failure_of(error, step.stage.name, self._source, replay)
        else:
            result.duplicate_of = self._equal_to(result) if step.stage.fingerprint else None
        result.seconds = time.perf_counter() - started
        return result

    def _equal_to(self, result: Result) -> Result | None:
        same_stage = (each for each in self._results.values() if each.step.stage is result.step.stage)
        originals = (each for each in same_stage if not (each.duplicate_of or isinstance(each.value, Failure)))
        return next((each for each in originals if each.fingerprint == result.fingerprint), None)


def _inputs(step: Step, done: Mapping[str, Result]) -> tuple[Result, ...]:
    return tuple(done[each.stage].duplicate_of or done[each.stage] for each in step.inputs)


def _key(step: Step, done: Mapping[str, Result]) -> Hashable:
    """Return a value that is equal for two steps only if one run can serve both.

    An input counts by the identity of its `Result`, or by the picked value if the step takes only a part of it.
    """
    inputs = zip(step.inputs, _inputs(step, done), strict=True)
    return step.stage, step.settings, *(each.pick(result.value) if each.pick else result for each, result in inputs)


def _replay(last: Result, source: bytes) -> object:
    """Run the steps that led to a result again, on another spelling of the source."""

    @functools.cache
    def again(result: Result) -> object:
        return result.step.run(source, [again(each) for each in result.inputs])

    return again(last)
