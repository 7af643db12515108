"""Tunes a manifest's shards one after another, and writes each one's winners to the tuning file as soon as it has them.

    profile   time the default, and rank its kernels
    search    time candidates briefly, the hottest kernels' first, until there are no more or the time is up
    confirm   time each kernel's best few again, for longer. The best of many brief timings is partly luck
    verify    time the whole program, as it will be built, beside the default and beside what the file had

A winner must pass all of the last three, each on new samples, so noise can cost a gain but hardly ever cause a loss.
"""

import contextlib
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cache.keys import digest_of
from farm.build.farm_protocol import Farm
from farm.errors import CompileError, RunError
from farm.project.tuning_file import TuningFile, Winner
from farm.spec.kernels import Kernel
from farm.tuning.device_process import NoDevice
from farm.tuning.inputs import Inputs
from farm.tuning.journal import Dropped, Journal, JournalFile, Report
from farm.tuning.kinds import Choices, Kind, kind_of
from farm.tuning.measurements import Effort, Measurement, Speedup
from farm.tuning.search import Search
from farm.tuning.trials import Built, Trials
from workers.spec.tuning import Config

_BRIEFLY, _AGAIN, _WHOLE = Effort(0.05, 5), Effort(0.25, 15), Effort(0.5, 21)
# A kernel must gain the first, and the whole program the second. The ratio of two builds differs by several percent
# between processes, so a smaller gain could be a loss in the next one.
_KERNEL_GAIN, _PROGRAM_GAIN = 1.03, 1.06
# Kernels with less of the time than this are left alone, unless there are so many that they add up to the second share.
_LEAST_SHARE, _MOST_LEFT_ALONE = 0.01, 0.1
_KERNELS_IN_A_TRIAL, _TRIALS_IN_A_JOB, _FINALISTS = 12, 8, 3
# The search gets this share of a shard's time. The steps after it always finish, or it would have been in vain.
_SEARCH_SHARE = 0.75
# With less time than this, a shard would hardly start. A short budget for many shards is better spent on some of them.
_LEAST_SHARD_SECONDS = 10
_BUSY = "the machine was busy, so configurations with fewer threads were not believed: use --afresh once it is idle"
_NOT_FINITE = "many of its results were not finite, which weakens the check of values: give --input"


@dataclass(frozen=True)
class Progress:
    kernel: str
    target: str
    step: str
    tried: int = 0
    # More may turn up as the search goes on.
    untried: int = 0


@dataclass(frozen=True)
class Tuner:
    farm: Farm
    file: TuningFile
    # The journals are kept in this folder.
    home: Path
    budget_seconds: float
    inputs: Inputs = field(default_factory=Inputs)
    # A candidate hangs if it takes this many seconds longer than its default gives reason to expect.
    patience: float = 10
    starts_afresh: bool = False
    on_progress: Callable[[Progress], None] = lambda progress: None
    kind_of: Callable[[Kernel, str], Kind] = kind_of

    def tune(self, kernels: Sequence[Kernel]) -> Iterator[Report]:
        """Yield a report for each shard. Each gets an equal share of the time that is left."""
        end, shards = time.monotonic() + self.budget_seconds, [(each, at) for each in kernels for at in each.shards]
        refusals = [self.kind_of(kernel, target).refusal(kernel, target) for kernel, target in shards]
        for number, (kernel, target) in enumerate(shards):
            shard: dict[str, Any] = {"kernel": kernel.name, "target": target}
            if refusal := refusals[number]:
                yield Report(**shard, state="skipped", reason=refusal)
                continue
            if (left := end - time.monotonic()) <= 0:
                yield Report(**shard, state="skipped", reason="the time ran out", is_complete=False)
                continue
            seconds = min(max(left / refusals[number:].count(None), _LEAST_SHARD_SECONDS), left)
            try:
                with tempfile.TemporaryDirectory(prefix="farm-tune-") as scratch:
                    report = _Shard(self, kernel, target, Path(scratch), seconds).tune()
            except NoDevice as error:
                refusals = [str(error) if at == target else old for (_, at), old in zip(shards, refusals, strict=True)]
                report = Report(**shard, state="skipped", reason=str(error))
            except (CompileError, RunError) as error:
                report = Report(**shard, state="failed", reason=str(error))
            else:
                self.file.replace(kernel.name, target, report.winners)
            yield report


class _Shard:
    def __init__(self, tuner: Tuner, kernel: Kernel, target: str, scratch: Path, seconds: float) -> None:
        self._tuner, self._kernel, self._target, self._kind = tuner, kernel, target, tuner.kind_of(kernel, target)
        self._search_end = time.monotonic() + _SEARCH_SHARE * seconds
        self._searches: dict[str, Search] = {}
        # Only the keys count: this is a set that keeps its order.
        self._notes: dict[str, None] = {}
        self._progress = Progress(kernel.name, target, "building the default")
        self._trials = Trials(
            tuner.farm, self._kind, kernel, target, scratch, lambda: tuner.on_progress(self._progress)
        )
        # A manifest may list the candidates, which then are not in the default's key.
        offered = digest_of(repr(self._kind.tunables(kernel, self._trials.metadata)).encode())
        self._journal_file = JournalFile(tuner.home, self._trials.metadata["key"] + offered, tuner.inputs)
        self._journal = Journal() if tuner.starts_afresh else self._journal_file.read()

    def tune(self) -> Report:
        committed = self._tuner.file.winners.get((self._kernel.name, self._target), {})
        if (earlier := self._journal.report) and earlier.winners == committed:
            notes = [*earlier.notes, "this is an earlier run's result: --afresh measures again"]
            return earlier.model_copy(update={"kernel": self._kernel.name, "notes": notes})
        with contextlib.closing(self._trials.open_device(self._tuner.inputs, self._tuner.patience)) as device:
            seconds = self._profile()
            if device.finite_share < 0.5:
                self._notes[_NOT_FINITE] = None
            self._search()
            is_complete = not any(search.untried() for search in self._searches.values())
            winners, speedup = self._verify(self._confirm(), committed)
        report = Report(
            kernel=self._kernel.name,
            target=self._target,
            state="tuned" if winners else "default",
            seconds=seconds,
            speedup=round(speedup, 3),
            winners=winners,
            tried=sum(map(len, self._journal.speedups.values())),
            dropped=self._journal.dropped,
            is_complete=is_complete,
            notes=list(self._notes),
        )
        self._journal.report = report if is_complete else None
        self._journal_file.write(self._journal)
        return report

    def _profile(self) -> float:
        """Make a search for each kernel that is worth one, the hottest first. Return the seconds of a call."""
        self._show("timing the default")
        default, tunables = self._trials.default, self._kind.tunables(self._kernel, self._trials.metadata)
        if isinstance(profile := self._trials.measure(default, default, _BRIEFLY), str):
            raise RunError(f"its default {profile}")
        self._times_kernels = profile.times_kernels
        costs = [profile.seconds(at) if profile.times_kernels else each.work for at, each in enumerate(tunables)]
        total, left = sum(costs) or 1, 1.0
        for number in sorted(range(len(tunables)), key=costs.__getitem__, reverse=True):
            tunable, share = tunables[number], costs[number] / total
            if share >= _LEAST_SHARE or (share and left > _MOST_LEFT_ALONE):
                speedups = self._journal.speedups.setdefault(tunable.name, {})
                self._searches[tunable.name] = Search(tunable, number, share, speedups)
            left -= share
        return profile.seconds()

    def _search(self) -> None:
        measured = 0

        def goes_on() -> bool:
            # Each run measures something, so that runs with any budget do finish in the end.
            return not measured or time.monotonic() < self._search_end

        while goes_on() and (untried := {name: each for name, it in self._searches.items() if (each := it.untried())}):
            self._show("searching")
            for search, config, timed in self._measure(self._packed(untried)[:_TRIALS_IN_A_JOB], _BRIEFLY, goes_on):
                search.note(config, timed.undisturbed_speedup(search.number) if timed else 0)
                measured += 1
            self._journal_file.write(self._journal)

    def _confirm(self) -> dict[str, Winner]:
        """Return the best finalist of each kernel whose gain holds, in the order of the time that they save."""
        self._show("confirming")
        finalists = {name: search.finalists(_FINALISTS) for name, search in self._searches.items()}
        winners: dict[str, Winner] = {}
        for search, config, timed in self._measure(self._packed(finalists), _AGAIN, lambda: True):
            best = winners.get(search.name)
            # A whole call's time holds all the other kernels too, so the gain is smaller there.
            least = _KERNEL_GAIN if self._times_kernels else 1 + (_KERNEL_GAIN - 1) * search.share
            if timed and (speedup := timed.speedup(search.number)).is_gain(max(least, best.speedup if best else 0)):
                winners[search.name] = Winner(config, search.tunable.shape, round(speedup.median, 2))

        def saving(name: str) -> float:
            return (self._searches[name].share if self._times_kernels else 1) * (1 - 1 / winners[name].speedup)

        return {name: winners[name] for name in sorted(winners, key=saving, reverse=True)}

    def _verify(self, found: dict[str, Winner], committed: dict[str, Winner]) -> tuple[dict[str, Winner], float]:
        """Return the winners to keep, and their speedup. What the file has stays, unless it loses or is beaten."""
        self._show("timing the whole program")
        # One kernel's gain can be its neighbour's loss, as when it leaves its results in another core's cache.
        counts = dict.fromkeys(count for count in (len(found), (len(found) + 1) // 2, 1) if count <= len(found))
        subsets = [dict(itertools.islice(found.items(), count)) for count in counts if count]
        default, old = self._trials.build([{}, _choices(committed)], is_final=True)
        if old.stale:
            self._notes[f"stale entries were removed: {', '.join(old.stale)}"] = None
            committed = {name: winner for name, winner in committed.items() if name not in old.stale}
            (old,) = self._trials.build([_choices(committed)], is_final=True)
        kept = self._whole_speedup(default, old) if committed else None
        if kept and kept.median < 1:
            committed, kept = {}, None
        for subset in subsets:
            (new,) = self._trials.build([_choices(subset)], is_final=True)
            if (speedup := self._whole_speedup(default, new)).is_gain(_PROGRAM_GAIN):
                if not kept or (new.choices != old.choices and self._whole_speedup(old, new).is_gain(_PROGRAM_GAIN)):
                    return subset, speedup.median
                break
        return committed, kept.median if kept else 1

    def _whole_speedup(self, base: Built, trial: Built) -> Speedup:
        if isinstance(outcome := self._trials.measure(base, trial, _WHOLE), str):
            self._notes[f"with {', '.join(trial.choices)} tuned, the whole program {outcome}"] = None
            return Speedup(0, 0)
        return outcome.speedup()

    def _packed(self, configs: Mapping[str, Sequence[Config]]) -> list[Choices]:
        """Deal each kernel's configurations into trials. A trial changes several kernels only if each has a timer."""
        named = [[(name, config) for config in each] for name, each in configs.items() if each]
        width = _KERNELS_IN_A_TRIAL if self._times_kernels else 1
        groups = (named[start : start + width] for start in range(0, len(named), width))
        return [dict(filter(None, row)) for group in groups for row in itertools.zip_longest(*group)]

    def _measure(
        self, sets: Sequence[Choices], effort: Effort, goes_on: Callable[[], bool]
    ) -> Iterator[tuple[Search, Config, Measurement | None]]:
        """Yield each choice with its measurement, or with None if it is dropped or cannot be believed."""
        for tried in self._trials.try_all(sets, effort, goes_on):
            for name, config in tried.choices.items():
                search, timed = self._searches[name], None
                if not isinstance(tried.outcome, Measurement):
                    self._journal.dropped.append(Dropped(name=name, config=config, reason=tried.outcome))
                    search.note(config, 0)
                elif tried.outcome.is_busy and self._kind.uses_fewer_cores(search.tunable, config):
                    self._notes[_BUSY] = None
                else:
                    timed = tried.outcome
                yield search, config, timed
            self._show(self._progress.step)

    def _show(self, step: str) -> None:
        searches = self._searches.values()
        tried, untried = sum(len(each.speedups) for each in searches), sum(len(each.untried()) for each in searches)
        self._progress = Progress(self._kernel.name, self._target, step, tried, untried)
        self._tuner.on_progress(self._progress)


def _choices(winners: Mapping[str, Winner]) -> Choices:
    return {name: winner.config for name, winner in winners.items()}
