"""The packed check's settings, and the programs that `make gpu-check` packs, at small sizes."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import farm
from benchmarks.gpu_check import checked, formulas, timed
from benchmarks.gpu_check.projects import Goal, write
from farm.errors import UsageError
from farm.measuring.check import difference, thinned
from farm.measuring.check_settings import read_settings
from farm.runtime.devices.dlpack import HostTensor
from tests.support import ADD, farm_command, write_project
from tests.support.native import stand_in_drivers
from tests.workers.compiler.xla import by_xla
from workers.spec.matrix_instructions import MATRIX_INSTRUCTIONS
from workers.spec.targets import TARGETS


def pack(folder, *arguments):
    done = farm_command("pack-check", *arguments, "-o", archive := folder / "check.pyz")
    assert done.returncode == 0, done.stderr
    return archive


def run(archive, *arguments, **environment):
    done = subprocess.run(
        [sys.executable, archive, *arguments], capture_output=True, text=True, env=os.environ | environment
    )
    return done.returncode, done.stdout.splitlines() or done.stderr


def test_the_tolerance_of_sums_allows_tf32_only_where_it_is_allowed_and_notices_a_missing_term():
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 64, 4096)).astype(np.float32)
    exact = (x.astype(float) @ y.T).astype(np.float32)
    rounded = x.astype(np.float16).astype(np.float32) @ y.astype(np.float16).astype(np.float32).T
    strict, coarse = (formulas.matmul(dtype).tolerance for dtype in ("float32", "tf32"))
    assert (difference(x @ y.T, exact, strict), difference(rounded, exact, coarse)) == (None, None)
    assert difference(rounded, exact, strict)
    assert difference(x[:, 1:] @ y[:, 1:].T, exact, coarse)


@pytest.mark.parametrize(
    ("text", "says"),
    [("[add]\ntolerence = 1", "add.tolerence: Extra"), ("[ad]", "no kernel named 'ad'"), ("[add", "check.toml: ")],
)
def test_a_mistake_in_the_settings_is_named(tmp_path, text, says):
    (tmp_path / "check.toml").write_text(text)
    with pytest.raises(UsageError, match=says):
        read_settings(tmp_path / "farm.toml", ["add"])


def test_a_check_has_its_cases_its_smaller_references_and_its_goals(tmp_path):
    cases = [{"m": 40}, {"m": 1}]
    mine = write(tmp_path / "mine", {"dynamic": formulas.matmul("float32", cases=cases, k=9, n=5)}, ["sim"])
    elsewhere = write_project(tmp_path / "elsewhere", {"add": ADD}, ["gfx900"])
    rows = replace(formulas.norm("softmax", "float16", rows=50, length=24), flops=1e12, goal=Goal(1e3, "a copy"))
    # The second one's rows depend on each other, so its smaller version does not stand for it.
    columns = replace(rows, function=lambda x: x - x.max(0))
    to_time = {name: replace(each, smaller={"rows": 4}) for name, each in {"rows": rows, "wrong": columns}.items()}
    archive = pack(tmp_path, mine, elsewhere, "--timed", write(tmp_path / "timed", to_time, ["sim"]))
    status, (wrong, _, row, _, counts) = run(archive, "--target", "sim")
    assert re.fullmatch(r"wrong: shapes \[\[50, 24\]\]: \d+ of 96 differ.*", wrong)
    assert re.fullmatch(r"rows +[\d.]+ +[\d.]+ +\d+% +- +- +[\d.]+ +100000% of a copy: MISSED", row)
    assert (status, counts) == (1, "sim: 2 passed, 1 failed, 1 not built for this target")
    assert run(archive, "--only", "dyn*") == (0, ["sim: 1 passed, 0 failed"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("row", MATRIX_INSTRUCTIONS.values(), ids=str)
def test_some_checked_program_uses_each_matrix_instruction(row, capsys):
    target = next(each for each in checked.TARGETS if row.name in TARGETS[each].matrix_instructions)
    farm.compile(checked.PROGRAMS[f"matmul_{row.operand}"].source(), target, print_llvmir=True)
    assert row.intrinsic in capsys.readouterr().err


@pytest.mark.large
def test_the_checked_programs_pass_on_the_simulator(tmp_path):
    """The few that would take the simulator minutes get fewer rows."""
    most = {"m": 300, "rows": 4}
    programs = {
        name: replace(each, sizes={size: min(value, most.get(size, value)) for size, value in each.sizes.items()})
        for name, each in checked.PROGRAMS.items()
    }
    archive = pack(tmp_path, write(tmp_path / "checked", programs, ["sim"]))
    assert run(archive) == (0, [f"sim: {len(programs)} passed, 0 failed"])


def shrunk(name):
    """A timed program at small sizes, of which its smaller version still has only a part."""
    program = timed.PROGRAMS[name]
    most = {"batch": 3, "heads": 3, "layers": 2, "side": 16, "k": 256, "m": 24, "n": 24, "rows": 24, "group": 128}
    sizes = {size: min(value, most.get(size, 40)) for size, value in program.sizes.items()}
    return replace(program, sizes=sizes, smaller={size: min(value, 5) for size, value in program.smaller.items()})


@pytest.mark.large
@pytest.mark.parametrize("name", timed.PROGRAMS)
def test_a_peer_and_a_smaller_version_compute_what_their_program_does(name):
    import torch

    from benchmarks.gpu_check import peers

    program, random = shrunk(name), np.random.default_rng(0)
    inputs = [random.uniform(*each.range, each.shape).astype(each.dtype) for each in program.arguments(**program.sizes)]
    expected = by_xla(program.function, *inputs)
    results = getattr(peers, name)(*(torch.from_dlpack(HostTensor(each.copy())) for each in inputs))
    for got, want in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
        assert str(got.dtype) == f"torch.{want.dtype}"
        assert difference(got.double().numpy().astype(want.dtype), want, program.tolerance) is None
    shapes = [each.shape for each in program.arguments(**program.sizes | program.smaller)]
    for part, whole in zip(by_xla(program.function, *map(thinned, inputs, shapes)), expected, strict=True):
        assert difference(thinned(whole, part.shape), part, program.tolerance) is None


@pytest.mark.large
def test_a_gpt2_step_is_timed_beside_its_peer_and_can_be_captured_in_a_graph(tmp_path):
    programs = {name: shrunk(name) for name in ("attention_grouped", "gpt2_decoding", "gpt2_prefill")}
    folder = write(tmp_path / "timed", programs, ["sim", "sm_80"], is_timed=True)
    archive = pack(tmp_path, write_project(tmp_path / "checked", {"add": ADD}, ["sim"]), "--timed", folder)
    status, lines = run(archive, "--target", "sim", TORCHDYNAMO_DISABLE="1")
    assert (status, lines[-1]) == (0, "sim: 4 passed, 0 failed")
    assert re.fullmatch(r"attention_grouped( +[\d.]+%?){7} +80% of PyTorch: MISSED", lines[1])
    assert all(re.fullmatch(r"gpt2_\w+( +[\d.]+%?){6}", line) for line in lines[2:4])

    # The stand-in driver runs no kernel, so the check would stop at the results. This only times the step.
    farm.compile(programs["gpt2_decoding"].source(), "sm_80").save(tmp_path / "step")
    stand_in_drivers(tmp_path)
    script = """
import farm, numpy as np, sys
from farm.measuring.stopwatch import stopwatch_for
step = farm.load(sys.argv[1])
signature = step.metadata["signature"]
tensors = [[np.zeros(each["shape"], each["dtype"]) for each in signature[side]] for side in ("arguments", "results")]
stopwatch_for(step).kernel(step, *tensors)
"""
    _, asked = run("-c", script, tmp_path / "step", LD_LIBRARY_PATH=str(tmp_path / "cuda"), DEVICE="sm_80")
    captured = asked[asked.index("begin capture") + 1 : asked.index("end capture")]
    assert {line.split()[0] for line in captured} - {"upload"} == {"launch"}
