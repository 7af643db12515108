import ctypes.util
import subprocess
import sys

import numpy as np
import pytest

import farm
from tests.support import ADD, assert_same, chain, numbered, tf_op


def misaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x.T,
        lambda x: x[::-1, ::3],
        lambda x: x.reshape(-1)[1:],
        lambda x: np.broadcast_to(x[0], (5, 60)),
        lambda x: x.astype(">f4"),
        lambda x: x[2, 1],
        misaligned,
        read_only,
    ],
)
def test_an_array_may_have_any_layout(layout, target):
    x = layout(numbered(40, 60))
    assert_same(farm.compile(ADD, target)(x, x), np.asarray(2 * x, np.float32))


def test_two_arguments_may_be_views_of_one_buffer(target):
    x = numbered(3, 8)
    assert_same(farm.compile(ADD, target)(x, x[0]), x + x[0])


def test_python_numbers_take_the_arguments_type_if_they_fit():
    assert_same(farm.compile(ADD)(2, 0.5), np.array(2.5, np.float32))
    for bad, says in ((0.5, "has dtype float64, but the kernel takes int8"), (300, "cannot become an array of int8")):
        with pytest.raises(farm.ArgumentError, match=says):
            farm.compile(tf_op("Neg", "i8", 1))(bad)


def test_a_wrong_dtype_or_count_names_both_sides(target):
    program = farm.compile(ADD, target)
    with pytest.raises(farm.ArgumentError, match="argument 1 has dtype float64, but the kernel takes float32"):
        program(numbered(3), np.ones(3))
    with pytest.raises(farm.ArgumentError, match="takes 2 arguments, and was given 1"):
        program(numbered(3))


def test_a_result_too_large_for_memory_is_an_error():
    program = farm.compile(tf_op("SelectV2", "i1", 3))
    shapes = [(2**17, 1, 1), (2**17, 1), (2**17,)]
    with pytest.raises(farm.RunError, match="out of memory"):
        program(*(np.zeros(shape, bool) for shape in shapes))


def test_buffers_are_printed_on_request(target, capsys):
    farm.compile(ADD, target, embed_memref_prints=True)(numbered(2), 10.0)
    assert capsys.readouterr().err.splitlines() == [
        "argument 0: array([1., 2.], dtype=float32)",
        "argument 1: array([10.], dtype=float32)",
        "farm_main_kernel_0 output 0: array([11., 12.], dtype=float32)",
    ]


@pytest.mark.parametrize(("gpu", "library", "vendor"), [("sm_80", "cuda", "NVIDIA"), ("gfx942", "amdhip64", "AMD")])
def test_a_missing_driver_is_named(gpu, library, vendor):
    if ctypes.util.find_library(library):
        pytest.skip("this machine has the driver")
    with pytest.raises(farm.RunError, match=f"no {vendor} driver is installed"):
        farm.compile(ADD, gpu)(1.0, 2.0)


def test_code_for_another_cpu_is_refused_and_not_run():
    other = "aarch64" if farm.compile(ADD).target != "aarch64" else "x86-64"
    with pytest.raises(farm.RunError, match=f"{other} was built for"):
        farm.compile(ADD, other)(1.0, 2.0)


def test_running_a_saved_program_of_numpys_types_imports_only_numpy(tmp_path):
    farm.compile(chain(1), "sim").save(tmp_path)
    script = (
        "import sys; before = set(sys.modules)\n"
        "import farm.runtime, numpy\n"
        "farm.load(sys.argv[1])(numpy.ones(3, 'float32'))\n"
        "print(*sorted({name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names))"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert {name for name in done.stdout.split() if not name.startswith("_")} == {"farm", "numpy"}
