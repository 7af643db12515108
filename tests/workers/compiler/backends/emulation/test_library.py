"""TensorFlow's library of kernels, under emulation, against NumPy and SciPy."""

import contextlib
import json
import re

import numpy as np
import pytest

import farm
from farm.project.manifest import read_manifest
from tests.support import DTYPES, ROOT, assert_close, build_counts
from tests.support.server import Server
from tests.workers.compiler.frontend.scalar.tensorflow_references import expected, operands

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

GPUS = ["sm_80", "sm_90", "gfx942", "gfx1100"]
LIBRARY = read_manifest(ROOT / "examples/tensorflow", GPUS)
ELEMENT_OF = {np.dtype(dtype).name: element for element, dtype in DTYPES.items()}


def op_of(kernel):
    return re.search(r'"tf\.(\w+)"', kernel.source.decode())[1]


def runs_for(kernel, program):
    """Yields several blocks with a tail, a scalar and an empty tensor, and for several operands, two broadcasts."""
    arrays = operands(op_of(kernel), ELEMENT_OF[program.metadata["signature"]["arguments"][-1]["dtype"]])
    if op_of(kernel) == "Cast":
        # NumPy does not define a conversion that is out of range.
        arrays = [(abs(arrays[0].real.astype(float)) % 100).astype(arrays[0].dtype)]
    yield arrays
    yield [each[7] for each in arrays]
    yield [each[:0] for each in arrays]
    if len(arrays) > 1:
        yield [arrays[0][:1031], *(each[5] for each in arrays[1:])]
        yield [arrays[0][:35].reshape(5, 1, 7), *(each[:21].reshape(3, 7) for each in arrays[1:])]


def faults_of(kernel, program):
    result = ELEMENT_OF[program.metadata["signature"]["results"][0]["dtype"]]
    try:
        for arrays in runs_for(kernel, program):
            assert_close(program(*arrays), expected(op_of(kernel), list(map(np.asarray, arrays)), result), slack=4)
    except (AssertionError, farm.RunError) as error:
        return {f"{kernel.name} on {program.target}": str(error)}
    return {}


@pytest.mark.parametrize("third", [0, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in (1, 2))])
def test_one_kernel_of_each_op(third):
    """The targets take turns, and so do each op's types. test_tensorflow_ops.py has every op in `make test`."""
    by_op, faults = {}, {}
    for kernel in LIBRARY:
        by_op.setdefault(op_of(kernel), []).append(kernel)
    for number, kernels in list(enumerate(by_op.values()))[third::3]:
        kernel, gpu = kernels[number // len(GPUS) % len(kernels)], GPUS[number % len(GPUS)]
        options = kernel.shards[gpu].model_dump(exclude_defaults=True)
        faults |= faults_of(kernel, farm.compile(kernel.source, gpu, **options, emulate=True))
    assert (len(by_op), faults) == (86, {})


@pytest.mark.exhaustive
def test_every_kernel_for_every_target_as_ray_workers_build_it(tmp_path):
    with contextlib.closing(Server(tmp_path, FARM_WORKERS="2")) as server:
        for gpu in GPUS:
            build = ("build", ROOT / "examples/tensorflow", "-t", gpu, "--server", server.url)
            assert build_counts(*build, "-o", tmp_path / "emulated", "--emulate") == (0, 602, 0)
            assert build_counts(*build, "-o", tmp_path / "plain") == (0, 602, 0)
    faults = {}
    for kernel in LIBRARY:
        shipped = json.loads((tmp_path / "plain" / kernel.name / "metadata.json").read_text())["targets"]
        for gpu in GPUS:
            program = farm.load(tmp_path / "emulated" / kernel.name, gpu, emulate=True)
            assert shipped[gpu]["artifacts"].items() < program.metadata["artifacts"].items()
            faults |= faults_of(kernel, program)
    assert faults == {}
