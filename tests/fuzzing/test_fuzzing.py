"""The random programs agree with XLA, and the machinery that says so would notice if they did not."""

import contextlib
import os
import re
import signal
from dataclasses import replace

import numpy as np
import pytest

import farm
from tests.fuzzing import checker, command, comparison
from tests.fuzzing.comparison import Verdict, compare, mismatch
from tests.fuzzing.compiling import compile_for
from tests.fuzzing.generator import generate
from tests.fuzzing.program import Program, Statement, Value
from tests.fuzzing.ranges import Range

TARGETS = ("host", "sim", "sm_80", "sm_90", "gfx942", "gfx1100")


def test_random_programs_agree_with_xla(capsys):
    status = command.main(["--count", "12", "--targets", ",".join(TARGETS), "--rotate"])
    printed = capsys.readouterr().out
    assert status == 0, printed
    for target in TARGETS:
        assert re.search(rf"^{target}: [1-9]\d* agreed, 0 differed, 0 refused, 0 crashed$", printed, re.MULTILINE)


def test_a_seed_decides_the_program_and_its_arrays():
    assert str(generate(7)) == str(generate(7)) != str(generate(8))


def test_the_programs_have_every_kind_of_op_and_shape():
    programs = [generate(seed) for seed in range(150)]
    source = "\n".join(program.source for program in programs)
    ops = "add broadcast_in_dim transpose slice reduce_sum dot_general gather scatter while_loop scan cond sort"
    assert [op for op in ops.split() if f"lax.{op}(" not in source] == []
    sizes = {size for program in programs for value in program.inputs for size in value.shape}
    assert {0, 1, 7, "n0", "n0 - 1"} <= sizes
    assert max(size for size in sizes if isinstance(size, int)) > 32_768


def test_rotation_gives_each_program_one_gpu_target():
    assert [command.in_rotation(["sm_80", "host", "gfx942"], seed) for seed in range(3)] == [
        ["sm_80", "host"],
        ["host", "gfx942"],
        ["sm_80", "host"],
    ]


@pytest.mark.parametrize(
    ("got", "want", "tolerance"),
    [
        (np.nextafter(np.float32(1), np.float32(2)), np.float32(1), 0),
        (np.float32(1.00001), np.float32(1), 2e-6),
        (np.float32([1e6, 2e-6]), np.float32([1e6, 1e-6]), 2e-6),
        (np.float32("nan"), np.float32("inf"), 2e-6),
        (np.uint64(2**63 + 1), np.uint64(2**63), 0),
        (np.uint8([2]).view(bool), np.array([True]), 0),
        (np.int32([1]), np.int64([1]), 0),
        (np.zeros((0, 2)), np.zeros((2, 0)), 0),
    ],
)
def test_the_least_difference_is_noticed(got, want, tolerance):
    assert mismatch(np.asarray(got), np.asarray(want), tolerance)
    assert mismatch(np.asarray(want), np.asarray(want), tolerance) is None


def test_a_range_fits_a_type_only_if_no_number_in_it_rounds():
    assert Range(2048).fits("float16")
    assert not Range(2049).fits("float16")
    assert not (Range(64, 0.5) * Range(32)).fits("float16")


def program_of(*expressions):
    """Each expression makes the next of `v2`, `v3` and so on, and the last two are returned."""
    inputs = tuple(Value(name, (12, 12), "int32") for name in ("x0", "x1"))
    values = [replace(inputs[0], name=f"v{number + 2}") for number in range(len(expressions))]
    statements = tuple(Statement((v,), f"{v} = {source}") for v, source in zip(values, expressions, strict=True))
    arrays = np.random.default_rng(0).integers(1, 9, (2, 12, 12), np.int32)
    return Program(inputs, statements, tuple(values[-2:]), (tuple(arrays),))


class InProcessChecker:
    """It runs in the test's own process, so that a fault can be patched in."""

    def __init__(self, home):
        pass

    def check(self, program, targets):
        reference, *outcomes = compare(program, targets)
        return {comparison.REFERENCE: reference} if reference else dict(zip(targets, outcomes, strict=True))

    def close(self):
        pass


@pytest.fixture
def run_on(monkeypatch, capsys):
    """Run the command on one given program, and give its exit status and what it printed."""

    def run(program, *flags):
        monkeypatch.setattr(command, "Checker", InProcessChecker)
        monkeypatch.setattr(command, "generate", lambda seed: program)
        status = command.main(["--count", "1", "--first-seed", "5", "--targets", "host", *flags])
        return status, capsys.readouterr().out

    return run


def test_a_miscompiled_op_is_caught_and_shrunk_to_that_op(run_on, monkeypatch):
    def miscompile(text, *rest):
        return compile_for(text.replace("stablehlo.subtract", "stablehlo.add"), *rest)

    monkeypatch.setattr(comparison, "compile_for", miscompile)
    status, printed = run_on(program_of("x0 * x1", "v2.T", "v3 - x1", "lax.max(v4, x0)", "-v2"))
    assert status == 1
    assert "host: 0 agreed, 1 differed, 0 refused, 0 crashed; seeds [5]" in printed
    assert re.findall(r"stablehlo\.\w+", printed) == ["stablehlo.subtract"]
    assert set(re.findall(r"tensor<(.*?)>", printed)) == {"1x1xi32"}


def test_a_refusal_is_a_failure(run_on, monkeypatch):
    monkeypatch.setattr(comparison, "compile_for", lambda text, *rest: compile_for("not MLIR", *rest))
    status, printed = run_on(program_of("-x0"), "--no-shrink")
    assert status == 1
    assert "host: 0 agreed, 0 differed, 1 refused, 0 crashed; seeds [5]" in printed


def test_a_program_that_xla_cannot_run_is_a_failure(run_on):
    status, printed = run_on(program_of("x0.reshape(5)"))
    assert status == 1
    assert "JAX or XLA could not run 1; seeds [5]" in printed


def test_a_crash_of_the_compiler_is_told_from_a_refusal(monkeypatch):
    monkeypatch.setattr(comparison, "compile_for", lambda *_: [farm.CompilerCrashed("it died")])
    assert list(compare(program_of("-x0"), ["host"])) == [None, comparison.Failure(Verdict.CRASHED, "it died")]


def test_a_target_that_kills_its_process_has_crashed_and_the_next_still_runs(tmp_path, monkeypatch):
    with contextlib.closing(checker.Checker(str(tmp_path))) as checking:
        receive, answers = checking._receive, []

        def kill_after_the_first_answer():
            answers.append(receive())
            if len(answers) == 1:
                os.kill(checking._child.pid, signal.SIGKILL)
            return answers[-1]

        monkeypatch.setattr(checking, "_receive", kill_after_the_first_answer)
        outcomes = checking.check(program_of("-x0"), ["host", "sim"])
    assert outcomes == {"host": comparison.Failure(Verdict.CRASHED, "the process ended: Killed"), "sim": None}
