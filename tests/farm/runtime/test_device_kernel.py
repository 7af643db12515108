"""Launching device code that has no host code: under emulation, and through the stand-in for the driver."""

import sys

import numpy as np
import pytest

import farm
from tests.support import ROOT, assert_same, numbered
from tests.support.cuda import SCALE
from tests.support.native import output_of, stand_in_drivers

SOURCE = f"""{SCALE}
struct Line {{ short start; double slope; }};
extern "C" __global__ void reverse(float* x, Line line, long long shift, bool negates) {{
  extern __shared__ float row[];
  row[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = (negates ? -1 : 1) * (line.start + line.slope * row[blockDim.x - 1 - threadIdx.x] + shift);
}}
"""
LINE = np.array((-3, 0.5), np.dtype("i2,f8", align=True))[()]
X = numbered(100)


@pytest.fixture(scope="module")
def image():
    instantiations = ["scale<float, 3>", "scale<int, 1>"]
    return farm.compile(SOURCE, "sm_80", language="cuda", instantiations=instantiations, emulate=True)


def test_a_saved_kernel_runs_on_host_arrays_under_emulation(image, tmp_path):
    image.save(tmp_path)
    kernel, y = farm.load(tmp_path, emulate=True)["scale<float,3>"], np.zeros_like(X)
    kernel.launch((2, 1), 64, X, y, 0.5, np.int64(100))
    assert_same(y, X * 1.5)
    assert isinstance(kernel, farm.DeviceKernel)
    assert kernel.launches == [(image.metadata["instantiations"]["scale<float, 3>"], (2, 1, 1), (64, 1, 1))]


def test_a_kernel_takes_structs_and_dynamic_shared_memory(image):
    image["reverse"].launch(1, 8, x := numbered(8), LINE, -2, True, shared_memory=32)
    assert_same(x, 5 - numbered(8)[::-1] / 2)
    with pytest.raises(farm.RunError, match="out of bounds"):
        image["reverse"].launch(1, 8, x, LINE, 0, False, shared_memory=16)


def test_an_empty_grid_launches_nothing(image):
    (kernel := image["scale<float, 3>"]).launch(0, 64, X[:0], X[:0].copy(), 1, 0)
    assert kernel.launches == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, 64, X, X.copy(), 1.0), "takes 4 arguments, and was given 3"),
        ((1, 64, X.astype("f8"), X.copy(), 1.0, 4), "argument 0 has dtype float64, but the kernel takes float32"),
        ((1, 64, X[::2], X.copy(), 1.0, 4), "not contiguous"),
        ((1, 64, X, np.frombuffer(X.tobytes(), "f4"), 1.0, 4), "argument 1 is read-only"),
        ((1, 64, [1.0], X.copy(), 1.0, 4), "argument 0 is a list"),
        ((1, 64, X, X.copy(), 1.0, 2**31), "not a value of int"),
        ((1, 64, X, X.copy(), 1.0, 1.5), "not a value of int"),
        ((1, 512, X, X.copy(), 1.0, 4), "at most 256"),
        ((1, None, X, X.copy(), 1.0, 4), "the block is None"),
        (((1, 1, 1, 1), 64, X, X.copy(), 1.0, 4), "the grid is"),
    ],
)
def test_a_wrong_launch_is_refused(image, arguments, message):
    with pytest.raises(farm.ArgumentError, match=message):
        image["scale<float, 3>"].launch(*arguments)


def test_an_image_says_how_it_is_used(image):
    assert sorted(image.functions) == ["reverse", "scale<float, 3>", "scale<int, 1>"]
    for misuse, message in {
        lambda: image(X): "launch",
        lambda: image.launch(1, 1): "several kernels",
        lambda: image["absent"]: "pick one of .*reverse",
    }.items():
        with pytest.raises(farm.ArgumentError, match=message):
            misuse()


USER = """
from tests.farm.runtime.gpu_user import *
image = farm.load(sys.argv[1])
scale = image["scale<float, 3>"]
show("-- waits")
scale.launch((2, 3), 64, Foreign(), Foreign(), 1.0, 4)
show("-- queues")
scale.launch(1, 32, Foreign(name="input"), Foreign(), 1.0, 4, shared_memory=100_000, stream=7)
show("-- copies")
image["scale<int, 1>"].launch(1, 8, np.ones(4, "i4"), y := np.arange(4, dtype="i4"), 1.0, 4)
assert y.tolist() == [0, 1, 2, 3]
show("-- captures")
with capture(9) as replay:
    scale.launch(5, 32, Foreign(), Foreign(), 1.0, 4, stream=9)
show("-- refuses")
try:
    scale.launch(1, 32, Foreign(), Foreign(), 1.0, 4, shared_memory=200_000)
except farm.RunError as error:
    show(error)
"""


def test_a_kernel_is_launched_through_the_driver(image, tmp_path):
    image.save(tmp_path / "built")
    stand_in_drivers(tmp_path)
    environment = {"LD_LIBRARY_PATH": str(tmp_path / "cuda"), "DEVICE": "sm_80", "PYTHONPATH": str(ROOT)}
    _, *steps = output_of(sys.executable, "-c", USER, tmp_path / "built", **environment).split("-- ")
    waits, queues, copies, captures, refuses = (step.splitlines()[1:] for step in steps)
    assert waits == ["launch 6x64 on 0", "wait on 0"]
    assert {"shared 100000", "launch 1x32 on 7"} <= set(queues) and not {"wait on 7", "input is released"} & set(queues)
    assert [line.split()[0] for line in copies if "load" in line] == ["upload", "upload", "download"]
    assert "launch 5x32 on 9" in captures
    assert any("asking for that much shared memory failed" in line for line in refuses)
