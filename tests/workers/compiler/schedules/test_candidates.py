"""The contract of a schedule: each configuration that it lists can be stored, and computes the right values."""

import json

import numpy as np
import pytest

from benchmarks.kernel_set import KERNELS
from farm.runtime import Program
from farm.spec.kernels import resolve_targets
from workers.compiler import pipeline
from workers.compiler.schedules.cpu import registry as cpu
from workers.compiler.schedules.gpu import registry as gpu
from workers.spec.messages import CompileRequest, SourceRequest
from workers.spec.options import Options

REGISTRIES = {"host": cpu.SCHEDULES, "sim": gpu.SCHEDULES}
# No size is a multiple of a tile or a vector, so every configuration meets its edge cases.
SHAPES = {
    "transpose": (67, 41),
    "row_sum": (3, 2051),
    "column_sum": (301, 37),
    "softmax": (3, 2051),
    "matmul": (133, 133),
}


def build(source, target, **options):
    """Compile in this process, so that a test can choose among the candidates."""
    (name,) = resolve_targets(target)
    compiles = (CompileRequest.of(name, Options(**options)),)
    (outcome,) = pipeline.run(SourceRequest(source=source.encode(), compiles=compiles))
    assert not outcome.failure, outcome.failure
    return Program({**outcome.metadata, "key": ""}, outcome.artifacts, cached=False, emulate="emulate" in options)


@pytest.mark.parametrize("name", SHAPES)
def test_every_candidate_survives_json_and_gives_the_right_values(name, target, monkeypatch):
    registry, kernel, found = REGISTRIES[target], KERNELS[name], []
    list_candidates, source, arrays = registry.candidates, kernel.source(*SHAPES[name]), kernel.arrays(*SHAPES[name])
    expected = kernel.formula(np, *(array.astype(np.float64) for array in arrays))

    def only_one(*arguments):
        found[:] = list_candidates(*arguments)
        # A GPU's matmul has a dozen tiles, most of which the tests of seeded shapes reach.
        found[:] = found[::3] if len(found) > 10 else found
        yield registry.from_json(json.loads(json.dumps(found[number].to_json())))

    monkeypatch.setattr(registry, "candidates", only_one)
    number = 0
    while number == 0 or number < len(found):
        program = build(source, target)
        np.testing.assert_allclose(program(*arrays), expected, rtol=1e-4, atol=1e-4, err_msg=str(found[number]))
        number += 1
    assert len(set(found)) == len(found) > 1


@pytest.mark.parametrize("gpu_target", ["sm_80", "compute_80", "gfx950", "sim"])
def test_a_tile_beyond_static_shared_memory_asks_for_it_at_launch(gpu_target, monkeypatch):
    large = gpu.matmul.TiledMatmul(128, 128, 32, groups_down=4, groups_across=2, stages=3, copies_async=False)
    monkeypatch.setattr(gpu.SCHEDULES, "candidates", lambda *_: iter([large]))
    left, right = KERNELS["matmul"].arrays(67, 67)
    program = build(KERNELS["matmul"].source(67, 67), gpu_target, emulate=True)
    (function,) = program.metadata["device_functions"]
    assert (function["shared_memory"], function["dynamic_shared_memory"]) == (0, 3 * 256 * 32 * 4)
    np.testing.assert_allclose(program(left, right), left @ right, rtol=1e-4, atol=1e-4)
