"""Compare the farm's targets with XLA on random programs, and shrink each program that fails."""

import argparse
import contextlib
import math
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from farm.errors import UsageError
from farm.spec.kernels import resolve_targets, split_list
from tests.fuzzing.checker import Checker
from tests.fuzzing.comparison import REFERENCE, Verdict
from tests.fuzzing.compiling import is_emulated
from tests.fuzzing.generator import generate
from tests.fuzzing.program import stablehlo_of
from tests.fuzzing.shrinker import shrink

_PROGRESS_SECONDS = 15


def main(arguments=None):
    """Run the command. Its exit status is 0 only if every program agreed, and every target ran at least one."""
    options = _parse(arguments)
    campaign = _Campaign(options)
    with tempfile.TemporaryDirectory(prefix="fuzzing-") as folder, ThreadPoolExecutor(options.jobs) as threads:
        try:
            for job in [threads.submit(campaign.work, f"{folder}/{number}") for number in range(options.jobs)]:
                job.result()
        finally:
            campaign.stop()
    return campaign.summarize()


def _parse(arguments):
    parser = argparse.ArgumentParser("python -m tests.fuzzing", description=__doc__)
    parser.add_argument("--count", type=int, help="how many programs to run (default: 100, or no limit with --seconds)")
    parser.add_argument("--first-seed", type=int, default=0, help="the seed of the first program")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no program after this long")
    parser.add_argument("--targets", type=split_list, default="host,sim", help="a GPU target runs under emulation")
    parser.add_argument("--rotate", action="store_true", help="run each program on only one of the GPU targets")
    parser.add_argument("--jobs", type=int, default=1, help="how many programs to run at once")
    parser.add_argument("--no-shrink", action="store_true", help="print a failing program as it was generated")
    options = parser.parse_args(arguments)
    try:
        if any(len(resolve_targets(target)) != 1 for target in options.targets):
            parser.error("name each target, and not a group of them")
    except UsageError as error:
        parser.error(str(error))
    if options.jobs < 1 or not options.targets:
        parser.error("give at least one job and one target")
    options.targets = list(dict.fromkeys(options.targets))
    if options.count is None:
        options.count = 100 if options.seconds == math.inf else 2**32
    return options


def in_rotation(targets, seed):
    """Keep one of the GPU targets and all the others. The seed decides which, so that a run can be repeated."""
    gpus = [target for target in targets if is_emulated(target)]
    return [target for target in targets if target not in gpus or target == gpus[seed % len(gpus)]]


class _Campaign:
    """Hands out seeds to the jobs, which are threads that mostly wait for their checkers, and keeps the tally."""

    def __init__(self, options):
        self._options = options
        self._seeds = iter(range(options.first_seed, options.first_seed + options.count))
        self._lock = threading.Lock()
        self._started = self._reported = time.monotonic()
        self._stopped = False
        self._programs = self._failed_programs = 0
        self._agreed = Counter()
        # For each target, this has the verdict on each seed that failed.
        self._failed = defaultdict(dict)

    def stop(self):
        self._stopped = True

    def work(self, home):
        with contextlib.closing(Checker(home)) as checker:
            while not self._stopped and time.monotonic() - self._started < self._options.seconds:
                with self._lock:
                    seed = next(self._seeds, None)
                if seed is None:
                    return
                try:
                    self._try_seed(seed, checker)
                except Exception as error:
                    self.stop()
                    error.add_note(f"This happened on seed {seed}.")
                    raise

    def _try_seed(self, seed, checker):
        program, targets = generate(seed), self._options.targets
        outcomes = checker.check(program, in_rotation(targets, seed) if self._options.rotate else targets)
        if any(outcomes.values()) and not self._stopped:
            print(self._describe(seed, program, outcomes, checker), flush=True)
        self._count(seed, outcomes)

    def _describe(self, seed, program, outcomes, checker):
        failures = {name: failure for name, failure in outcomes.items() if failure}
        lines = ["", *(f"Seed {seed}, {name} {each.verdict}: {each.detail}" for name, each in failures.items())]
        target, first = next(iter(failures.items()))
        if target == REFERENCE:
            return "\n".join([*lines, str(program), ""])
        latest = first

        def still_fails(candidate):
            nonlocal latest
            failure = None if self._stopped else checker.check(candidate, [target]).get(target)
            if is_alike := bool(failure and failure.verdict == first.verdict):
                latest = failure
            return is_alike

        if not self._options.no_shrink:
            program = shrink(program, still_fails)
            lines.append(f"Shrunk, on {target}: {latest.detail}")
        return "\n".join([*lines, str(program), stablehlo_of(program.export())])

    def _count(self, seed, outcomes):
        with self._lock:
            self._programs += 1
            self._failed_programs += any(outcomes.values())
            for name, failure in outcomes.items():
                if failure:
                    self._failed[name][seed] = failure.verdict
                else:
                    self._agreed[name] += 1
            if (now := time.monotonic()) - self._reported > _PROGRESS_SECONDS:
                self._reported = now
                print(self._progress(), flush=True)

    def _progress(self):
        return f"{time.monotonic() - self._started:.0f} s: {self._programs} programs, {self._failed_programs} failed"

    def summarize(self):
        print(self._progress())
        for target in self._options.targets:
            failed = self._failed[target]
            verdicts = Counter(failed.values())
            counts = "".join(f", {verdicts[verdict]} {verdict}" for verdict in Verdict)
            print(f"{target}: {self._agreed[target]} agreed{counts}" + f"; seeds {sorted(failed)}" * bool(failed))
        if failed := self._failed[REFERENCE]:
            print(f"JAX or XLA could not run {len(failed)}; seeds {sorted(failed)}")
        return int(self._failed_programs > 0 or not all(self._agreed[target] for target in self._options.targets))
