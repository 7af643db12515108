"""What a call on a tiny array costs, beside a call to a `jax.jit` function."""

import statistics
import sys
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

import farm
from benchmarks.measuring import verdict
from tests.support import ADD
from tests.workers.compiler.xla import jax

ROUNDS, CALLS = 15, 5000


def microseconds(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Time each call. The result is the median over rounds, in each of which every call is timed once."""
    rounds = [{name: timeit.timeit(call, number=CALLS) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) / CALLS * 1e6 for name in calls}


def main() -> None:
    x, peer = np.arange(8, dtype=np.float32), jax.jit(jax.numpy.add)
    own = jax.device_put(x)
    built, later = farm.compile(ADD), farm.compile(ADD, jit=True)
    calls = {
        "jax.jit, on its own arrays": lambda: peer(own, own).block_until_ready(),
        "jax.jit, on NumPy's": lambda: peer(x, x).block_until_ready(),
        "a built kernel": lambda: built(x, x),
        "a JIT kernel": lambda: later(x, x),
    }
    assert all(np.array_equal(call(), x + x) for call in calls.values())
    costs = microseconds(calls)
    for name, cost in costs.items():
        print(f"{name}: {cost:.1f} µs")
    best = min(cost for name, cost in costs.items() if name.startswith("jax"))
    ours = {name: cost for name, cost in costs.items() if not name.startswith("jax")}
    verdicts = [verdict(name, f"{cost / best:.2f} of jax.jit's time", cost <= best) for name, cost in ours.items()]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
