"""The order of a search, the statistics that judge it, and the inputs that it runs on."""

import math

import numpy as np
import pytest

from farm.errors import ArgumentError
from farm.tuning.inputs import Inputs, argument_sets
from farm.tuning.measurements import Measurement
from farm.tuning.search import Search
from workers.spec.tuning import Tunable


def test_a_search_finds_the_best_mix_of_knobs_without_trying_them_all():
    knobs = [[{name: value} for value in range(1, 6)] for name in "abc"]
    default = {"schedule": "S", "a": 0, "b": 0, "c": 0}
    search = Search(Tunable(name="k", shape="", default=default, knobs=knobs), 0, 1, {})
    while configs := search.untried():
        for config in configs:
            a, b, c = ((default | config)[name] for name in "abc")
            # The third knob gains only together with the first.
            search.note(
                config,
                (1.2 if a == 2 else 1) * (1.1 if b == 5 else 0.7 if b else 1) * (1 + (a * c == 6) * (a == 2) / 4),
            )
    assert search.finalists(1) == [{"schedule": "S", "a": 2, "b": 5, "c": 3}]
    assert len(search.speedups) < 6**3 / 5


@pytest.mark.parametrize(("true_speedup", "least", "most"), [(0.97, 0, 0), (1, 0, 3), (1.15, 190, 200)])
def test_drift_and_spikes_hide_no_real_gain_and_make_up_hardly_any(true_speedup, least, most):
    chance, gains = np.random.default_rng(0), 0
    for _ in range(200):
        drift = np.exp(np.cumsum(chance.normal(0, 0.1, 41)))
        base, trial = drift * chance.lognormal(0, 0.04, (2, 41)) * np.where(chance.random((2, 41)) < 0.1, 5, 1)
        measurement = Measurement(base=base[:, None].tolist(), trial=(trial / true_speedup)[:, None].tolist())
        gains += measurement.speedup().is_gain(1.02)
    assert least <= gains <= most


def metadata_of(*arguments):
    return {"signature": {"arguments": [{"dtype": dtype, "shape": shape} for dtype, shape in arguments]}}


def test_random_integers_index_the_longest_table_and_often_a_short_one():
    declared = metadata_of(
        ("float32", [5000, 8]), ("int32", [None]), ("int8", [100]), ("int64", []), ("bfloat16", None)
    )
    table, indices, narrow, scalar, unranked = next(argument_sets(Inputs(shapes="1=[900]", size=7), declared))
    assert [each.shape for each in (table, indices, scalar, unranked)] == [(5000, 8), (900,), (), (7,)]
    assert indices.min() == 0 and 2500 < indices.max() < 5000 and (indices < 10).mean() > 0.2
    assert narrow.min() >= 0 and math.isfinite(unranked.sum())


def test_a_dynamic_size_is_never_guessed():
    with pytest.raises(ArgumentError, match="argument 0 has a dynamic size"):
        next(argument_sets(Inputs(), metadata_of(("float32", [None]))))
