"""Each target is lowered as itself, and targets share the stages whose inputs and settings are equal."""

import dataclasses
import itertools

import numpy as np
import pytest

import farm
from tests.support import DTYPES, assert_close, assert_same, function, one_op
from workers.compiler import pipeline
from workers.compiler.backends.amd import hsaco
from workers.compiler.backends.nvidia import ptx
from workers.compiler.backends.optimizer import optimizer_settings
from workers.compiler.chains import whole_chain
from workers.compiler.runner import Runner, Step
from workers.compiler.stages import Input, Stage
from workers.spec.messages import CompileRequest, Failure, SourceRequest
from workers.spec.options import Options
from workers.spec.targets import TARGETS

TANH = one_op("stablehlo.tanh", ["tensor<?xf32>"], "tensor<?xf32>").encode()


def build(source, *targets):
    """Return the outcomes, and for each stage the targets of each of its runs."""
    runs = {}

    def announce(stage, numbers):
        runs.setdefault(stage, []).append([targets[number] for number in numbers])

    compiles = tuple(CompileRequest.of(target, Options()) for target in targets)
    return pipeline.run(SourceRequest(source=source, compiles=compiles, dump_stages=True), announce), runs


def dump(outcome, stage):
    return next(text for name, text in outcome.dumps.items() if f"-{stage}." in name)


def test_targets_share_what_is_equal_and_get_the_bytes_that_they_get_alone():
    nvidia, amd = ["sm_80", "sm_90"], ["gfx90a", "gfx942"]
    outcomes, runs = build(TANH, *nvidia, *amd)
    assert runs["loops"] == runs["host"] == [nvidia + amd]
    assert sorted(runs["gpu"]) == sorted(runs["llvm"]) == [amd, nvidia]
    assert sorted(runs["lowlevel"]) == [["gfx90a"], ["gfx942"], nvidia]
    assert [".target sm_80" in dump(outcomes[0], "ptx"), ".target sm_90a" in dump(outcomes[1], "ptx")] == [True, True]
    for target, outcome in (("sm_90", outcomes[1]), ("gfx942", outcomes[3])):
        ((alone,), _) = build(TANH, target)
        assert (alone.artifacts, alone.metadata) == (outcome.artifacts, outcome.metadata)


def test_a_stage_is_shared_when_the_parts_that_it_picks_are_equal():
    calls = []
    measure = Stage("measure", lambda source, scale: (len(source), len(source) * scale))
    join = Stage("join", lambda source, size: calls.append(size) or source * size)
    inputs = (Input("copy"), Input("measure", pick=lambda sizes: sizes[0]))
    copy = Step(Stage("copy", bytes))
    chains = [[copy, Step(measure, scale, (Input("copy"),)), Step(join, None, inputs)] for scale in (1, 2, None)]
    first, second, broken = Runner(b"ab", lambda *_: None).run(chains)
    assert (first["join"].value, first["join"] is second["join"], calls) == (b"abab", True, [2])
    assert (list(broken), type(broken["measure"].value)) == (["copy", "measure"], Failure)


@pytest.fixture(scope="module")
def amended():
    """Give one program with much library math, just before the llvm stage of each vendor."""
    types = [f"tensor<?x{element}>" for element in ("f16", "bf16", "f32", "f64")]
    lines = [
        line
        for number, type_ in enumerate(types)
        for line in (
            f"%t{number} = stablehlo.tanh %x{number} : {type_}",
            f"%y{number} = stablehlo.multiply %t{number}, %x{number} : {type_}",
        )
    ]
    runner = Runner(function(types, types, *lines).encode(), lambda *_: None)
    requests = [CompileRequest.of(target, Options()) for target in ("sm_80", "gfx90a")]
    chains = map(whole_chain, pipeline._front_chains(runner, requests), requests)
    nvidia, amd = runner.run(
        [list(itertools.takewhile(lambda step: step.stage.name != "llvm", each)) for each in chains]
    )
    return {"cubin": (ptx.optimize, nvidia["amend"].value), "hsaco": (hsaco.optimize, amd["amend"].value)}


@pytest.mark.parametrize("name", [name for name, row in TARGETS.items() if row.optimized_as and row.kind != "ptx"])
def test_the_optimizer_makes_the_same_code_for_the_processor_that_a_row_borrows(name, amended):
    optimize, module = amended[TARGETS[name].kind]
    rows = (TARGETS[name], dataclasses.replace(TARGETS[name], optimized_as=None))
    borrowed, own = (str(optimize(module, optimizer_settings(row, Options()))) for row in rows)
    assert borrowed == own


@pytest.mark.parametrize("element", ["f16", "bf16"])
@pytest.mark.parametrize(("target", "instruction"), [("sm_90", "add.rn.{}"), ("sm_100", "sub.rn.f32.{}")])
def test_a_newer_gpu_gets_its_own_instructions_and_they_can_be_emulated(target, instruction, element, capsys):
    narrow, wide = f"tensor<?x{element}>", "tensor<?xf32>"
    lines = (
        f"%twice = stablehlo.add %x0, %x0 : {narrow}",
        f"%widened = stablehlo.convert %twice : ({narrow}) -> {wide}",
        f"%y0 = stablehlo.subtract %widened, %x1 : {wide}",
        f"%y1 = stablehlo.log_plus_one %x0 : {narrow}",
    )
    program = farm.compile(function([narrow, wide], [wide, narrow], *lines), target, emulate=True, print_ptx=True)
    assert instruction.format(element) in capsys.readouterr().err
    x, y = np.linspace(0, 9, 37).astype(DTYPES[element]), np.linspace(-1, 1, 37, dtype=np.float32)
    difference, logarithm = program(x, y)
    assert_same(difference, 2 * x.astype(np.float32) - y)
    assert_close(logarithm, np.log1p(x.astype(np.float64)).astype(x.dtype))


@pytest.mark.parametrize(("target", "swaps"), [("gfx942", False), ("gfx950", True), ("gfx1201", False)])
def test_an_amd_gpu_gets_the_shuffles_of_its_own_chipset(target, swaps, capsys):
    source = function(
        ["tensor<?x?xf32>"],
        ["tensor<?xf32>"],
        "%zero = stablehlo.constant dense<0.0> : tensor<f32>",
        "%y0 = stablehlo.reduce(%x0 init: %zero) applies stablehlo.add across dimensions = [0]",
        "  : (tensor<?x?xf32>, tensor<f32>) -> tensor<?xf32>",
    )
    program = farm.compile(source, target, emulate=True, print_llvmir=True)
    assert ("permlane32.swap" in capsys.readouterr().err) == swaps
    x = np.random.default_rng(0).integers(-99, 99, (301, 37)).astype(np.float32)
    assert_same(program(x), x.sum(0))
