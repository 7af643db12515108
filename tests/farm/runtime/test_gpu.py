"""What the runtime asks of a GPU's driver. The driver is a stand-in, which runs no device code."""

import sys

import pytest

import farm
from tests.native import output_of, stand_in_drivers
from tests.support import ADD, UPDATE

SCRIPT = """
import ctypes, sys
import numpy as np
import farm

def show(*words):
    ctypes.CDLL(None).fflush(None)
    print(*words, flush=True)

def load(name):
    return farm.load(f"{sys.argv[1]}/{name}")

def on_device(shape):
    return add(np.zeros(shape, np.float32), 0.0, from_dlpack=lambda array: array)

add, update = load("add"), load("update")
x, y, workspace = on_device(4), on_device(4), on_device(update.metadata["workspace_bytes"] // 4)
show("--")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    stand_in_drivers(folder := tmp_path_factory.mktemp("gpu"))
    for target in ("sm_80", "gfx942"):
        for name, source, options in (("add", ADD, {}), ("update", UPDATE, {}), ("later", ADD, {"jit": True})):
            farm.compile(source, target, **options).save(folder / name)
    return folder


def run(folder, device, *lines, **environment):
    """What is printed after SCRIPT, and up to a `show("--")` of the lines' own."""
    drivers = folder / ("cuda" if device.startswith("sm") else "hip")
    script = "\n".join([SCRIPT, *lines, 'show("--")'])
    printed = output_of(
        sys.executable, "-c", script, folder, LD_LIBRARY_PATH=str(drivers), DEVICE=device, **environment
    )
    return printed.split("--\n")[1].splitlines()


@pytest.mark.parametrize("device", ["sm_80", "gfx942"])
def test_with_a_workspace_and_a_stream_a_call_neither_allocates_nor_waits(folder, device):
    asked = run(folder, device, "assert update(x, y, donate=True, workspace=workspace, stream=7) is x")
    assert {(line.split()[0], line.split()[-1]) for line in asked} == {("upload", "7"), ("launch", "7")}


def test_tensors_stay_on_their_device_and_a_consumer_waits_for_the_stream(folder):
    asked = run(folder, "sm_80", "z = add(x, y, stream=7)", "z.__dlpack__(stream=9)", "show(z)")
    steps = ["allocate", "launch 1x256 on 7", "record on 7", "follow on 9"]
    assert asked == [*steps, "<farm.DeviceArray float32[4] on NVIDIA GPU 0>"]


def test_a_device_out_of_memory_is_an_error_and_the_next_call_works(folder):
    lines = ["try: on_device(9000)", "except farm.RunError as error: show(error)", "show(on_device(2).shape)"]
    said = [line for line in run(folder, "sm_80", *lines, MEMORY="9000") if line.startswith(("cannot", "("))]
    assert said == ["cannot allocate 36,000 bytes: cuMemAlloc_v2 failed on NVIDIA GPU 0: out of memory (2)", "(2,)"]


def test_a_jit_kernel_compiles_for_the_device_that_it_finds(folder):
    lines = ["later = load('later')", "later(x, y, out=x)", "show(later.variants[0].target)"]
    assert run(folder, "sm_86", *lines)[-1] == "sm_86"


@pytest.mark.parametrize("device", ["sm_80", "gfx942"])
def test_a_kernel_is_timed_by_replaying_a_graph_of_nothing_but_its_launches(folder, device):
    lines = ["from farm.runtime.stopwatch import stopwatch_for", "v = np.ones(4, np.float32)"]
    asked = run(folder, device, *lines, "assert stopwatch_for(update).kernel(update, [v, v], [v]) > 0")
    captured = asked[asked.index("begin capture") + 1 : asked.index("end capture")]
    assert {(line.split()[0], line.split()[-1]) for line in captured} == {("upload", "5"), ("launch", "5")}
    assert asked.count("replay on 5") == 10
