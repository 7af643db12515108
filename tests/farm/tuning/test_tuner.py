"""The tuner's decisions, on a real farm and a real child process."""

import contextlib

import pytest

from farm.build.embedded_farm import EmbeddedFarm
from farm.project.tuning_file import TuningFile, Winner, read_tuning
from farm.spec.kernels import Kernel, Origin, parse_options, resolve_targets
from farm.spec.locations import Locations
from farm.tuning.tuner import Tuner
from tests.support.tuned_sources import Ways
from workers.pools.local import LocalPool
from workers.spec.messages import Limits

(HOST,) = resolve_targets("host")
KERNEL = Kernel("double", b"", {HOST: parse_options({})}, Origin("double.mlir", b""))


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    home = tmp_path_factory.mktemp("tuner")
    with (
        contextlib.closing(LocalPool(1, Limits())) as pool,
        contextlib.closing(EmbeddedFarm(Locations(str(home), home / "index.sqlite"), pool)) as opened,
    ):
        yield opened


@pytest.fixture
def tune(embedded, tmp_path):
    def run(kind, budget=600, **settings):
        file = read_tuning(tmp_path / "tuning.toml", may_be_absent=True)
        (report,) = Tuner(embedded, file, tmp_path, budget, kind_of=lambda *_: kind, **settings).tune([KERNEL])
        assert read_tuning(file.path, may_be_absent=True).winners.get(("double", HOST), {}) == report.winners
        return report

    return run


def ways_of(report):
    return {name: winner.config["way"] for name, winner in report.winners.items()}


@pytest.mark.large
def test_a_bad_candidate_does_not_take_the_others_of_its_trial_with_it(tune):
    report = tune(Ways(first=["slow", "fast", "invalid"], second=["wrong", "usual", "usual"]))
    assert (ways_of(report), report.speedup, report.is_complete) == ({"first": "fast"}, 1.333, True)
    assert {(each.name, each.config["way"], each.reason.partition(":")[0]) for each in report.dropped} == {
        ("second", "wrong", "gives other values"),
        ("first", "invalid", "does not compile"),
    }


def test_a_candidate_that_hangs_crashes_or_gives_other_values_is_dropped_and_named(tune):
    report = tune(Ways(only=["hangs", "crashes", "wrong", "fast"]), patience=2)
    assert ways_of(report) == {"only": "fast"}
    hung, crashed, wrong = (each.reason for each in report.dropped)
    assert hung.startswith("hangs") and crashed == "crashes: Segmentation fault"
    assert wrong.startswith("gives other values: in result 0, 8 of 8 differ")


def test_a_kernel_s_gain_is_refused_if_the_whole_program_loses_and_so_is_a_committed_entry(tune, tmp_path):
    TuningFile(tmp_path / "tuning.toml").replace("double", HOST, {"only": Winner({"way": "slow"})})
    report = tune(Ways(only=["harms_neighbour"]))
    assert (report.state, report.winners, report.speedup) == ("default", {}, 1)


@pytest.mark.large
def test_runs_that_are_out_of_time_go_on_from_each_other_and_a_finished_one_is_not_repeated(tune):
    reports = [tune(kind := Ways(only=["slow", "fast"]), budget=0.001) for _ in range(3)]
    assert [(each.tried, each.is_complete, each.state) for each in reports] == [
        (1, False, "default"),
        (2, True, "tuned"),
        (2, True, "tuned"),
    ]
    assert kind.built == ["trial.usual"]
