"""The build machine's libm has no say in the bytes that are built."""

import itertools
import math

import numpy as np
import pytest
import scipy.special

import farm
from tests.support import assert_close, build_counts, files_under, function, write_project
from tests.support.native import cc
from workers.compiler.tools.libm.functions import FUNCTIONS, evaluate, roots_of_unity

REFERENCES = {name: getattr(np, name, None) or getattr(scipy.special, name) for name in FUNCTIONS}
UNARY = sorted(set(FUNCTIONS) - {"atan2", "pow"})


def test_the_functions_agree_with_numpy_to_the_last_digits_and_on_every_special_value():
    sizes = [0, 5e-324, 1e-9, 0.3, 1 - 1e-16, 1, math.pi / 2, 2, 5.5, 26, 700, 1e22, 1e308, math.inf]
    numbers = [math.nan, *(math.copysign(size, sign) for size in sizes for sign in (1, -1))]
    for name, reference in REFERENCES.items():
        cases = np.array(list(itertools.product(numbers, repeat=1 if name in UNARY else 2)))
        with np.errstate(all="ignore"):
            got, want = np.array([evaluate(name, *each) for each in cases.tolist()]), reference(*cases.T)
        np.testing.assert_allclose(got, want, rtol=1e-13 if name == "erfc" else 1e-15, atol=5e-324, err_msg=name)
        assert (np.signbit(got) == np.signbit(want))[want == 0].all(), name


@pytest.mark.parametrize("count", [1, 2, 3, 4, 4097])
def test_roots_of_unity_do_not_drift(count):
    want = np.exp(-2j * np.pi * np.arange(count) / count)
    np.testing.assert_allclose(np.array(roots_of_unity(count, -1)).view(complex), want, rtol=0, atol=2e-15)


def other_libm(folder):
    """A library to preload, whose results are off by enough to show in an f32."""

    def wrapper(name, type_, suffix):
        arguments = ["x"] if name in UNARY else ["x", "y"]
        parameters = ", ".join(f"{type_} {each}" for each in arguments)
        real = f'(({type_} (*)({parameters})) dlsym(RTLD_NEXT, "{name}{suffix}"))'
        return f"{type_} {name}{suffix}({parameters}) {{ return {real}({', '.join(arguments)}) * 1.000001; }}\n"

    wrappers = [wrapper(name, *each) for name in FUNCTIONS for each in (("double", ""), ("float", "f"))]
    (folder / "other.c").write_text("".join(["#define _GNU_SOURCE\n#include <dlfcn.h>\n", *wrappers]))
    cc("-shared", "-fPIC", "-fno-builtin", "other.c", "-o", "other.so", "-ldl", cwd=folder)
    return str(folder / "other.so")


def of_constants(type_):
    """Adds up every function of 0.3, or of 1.3 for `acosh`. MLIR folds these."""
    lines = [f"%c = arith.constant 0.3 : {type_}", f"%d = arith.constant 1.3 : {type_}"]
    operands = {name: "%d" if name == "acosh" else "%c" for name in UNARY} | {"atan2": "%c, %d", "powf": "%c, %d"}
    lines += [f"%y{at} = math.{name} {each} : {type_}" for at, (name, each) in enumerate(operands.items())]
    return function([], [type_] * len(operands), *lines)


# These constants appear only once LLVM has unrolled the loop, and then reach the intrinsics in libdevice and OCML.
IN_A_LOOP = function(
    ["tensor<f32>"],
    ["tensor<f32>"],
    "%y0 = linalg.map ins(%x0 : tensor<f32>) outs(%x0 : tensor<f32>) (%x: f32, %unused: f32) {",
    "  %start = arith.constant -1 : i32  %stop = arith.constant 3 : i32  %step = arith.constant 2 : i32",
    "  %total = scf.for %i = %start to %stop step %step iter_args(%sum = %x) -> f32 : i32 {",
    "    %f = arith.sitofp %i : i32 to f32  %wide = arith.sitofp %i : i32 to f64",
    "    %e = math.exp %f : f32  %l = math.log %e : f32  %s = math.sin %wide : f64",
    "    %narrow = arith.truncf %s : f64 to f32  %a = arith.mulf %sum, %l : f32  %b = arith.addf %a, %narrow : f32",
    "    scf.yield %b : f32 }",
    "  linalg.yield %total : f32 }",
)
# The compiler works out constants of its own for these: twiddle factors, log(2) and the bounds of 8-bit floats.
Z, X = "tensor<6xcomplex<f64>>", "tensor<?xf32>"
WITH_TABLES = function(
    [Z, "tensor<?xf8E4M3FN>"],
    [Z, X],
    f"%y0 = stablehlo.fft %x0, type = FFT, length = [6] : ({Z}) -> {Z}",
    f"%wide = stablehlo.convert %x1 : (tensor<?xf8E4M3FN>) -> {X}",
    f"%y1 = stablehlo.exponential %wide : {X}",
)


def test_another_libm_gives_the_same_bytes(tmp_path):
    sources = {"single": of_constants("f32"), "double": of_constants("f64"), "loop": IN_A_LOOP, "tables": WITH_TABLES}
    project, built = write_project(tmp_path / "project", sources, ["sm_80", "gfx942", "x86-64-v3"]), []
    for name, preloaded in (("own", ""), ("other", other_libm(tmp_path))):
        counts = build_counts("build", project, "--store", tmp_path / name, "-j", 1, LD_PRELOAD=preloaded)
        assert counts == (0, 12, 0)
        built.append(files_under(tmp_path / name / "entries"))
    assert built[0] == built[1]


def test_folded_constants_have_the_right_values():
    want = [REFERENCES[name](1.3 if name == "acosh" else 0.3) for name in UNARY] + [math.atan2(0.3, 1.3), 0.3**1.3]
    for type_, dtype in (("f32", np.float32), ("f64", np.float64)):
        assert_close(np.array(farm.compile(of_constants(type_), "host")()), np.array(want, dtype))
    assert farm.compile(IN_A_LOOP, "host")(np.float32(2)) == pytest.approx(-2)
