"""Sources, values and commands that many tests use."""

import contextlib
import hashlib
import json
import os
import sqlite3
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.support.launcher import run_afresh, run_script
from tests.support.services import find_program

ROOT = Path(__file__).parents[2]
FARM = str(Path(sys.executable).with_name("farm"))

DTYPES = {
    "i1": np.bool_,
    **{f"i{bits}": np.dtype(f"int{bits}").type for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": np.dtype(f"uint{bits}").type for bits in (8, 16, 32, 64)},
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
    "complex<f32>": np.complex64,
    "complex<f64>": np.complex128,
}
TOLERANCES = {
    "float16": 2e-3,
    "bfloat16": 2e-2,
    "float32": 2e-5,
    "float64": 1e-10,
    "complex64": 4e-5,
    "complex128": 1e-10,
}


def function(arguments, results, *lines):
    """The text of a `main` with these lines, whose arguments are %x0, %x1… and whose results are %y0, %y1…"""
    parameters = ", ".join(f"%x{number}: {type_}" for number, type_ in enumerate(arguments))
    returned = ", ".join(f"%y{number}" for number in range(len(results)))
    body = "".join(f"  {line}\n" for line in lines)
    types = ", ".join(results)
    return f"func.func @main({parameters}) -> ({types}) {{\n{body}  return {returned} : {types}\n}}\n"


def one_op(name, arguments, result, attributes=""):
    operands = ", ".join(f"%x{number}" for number in range(len(arguments)))
    line = f'%y0 = "{name}"({operands}) {{{attributes}}} : ({", ".join(arguments)}) -> {result}'
    return function(arguments, [result], line)


def tf_op(name, element="f32", arity=2, result=None, attributes=""):
    return one_op(f"tf.{name}", [f"tensor<*x{element}>"] * arity, f"tensor<*x{result or element}>", attributes)


ADD = tf_op("AddV2")


def scale_by(factor):
    """A small kernel that differs for each factor."""
    type_ = "tensor<64xf32>"
    return function(
        [type_],
        [type_],
        f"%c = stablehlo.constant dense<{factor}.0> : {type_}",
        f"%y0 = stablehlo.multiply %x0, %c : {type_}",
    )


def chain(length, op="stablehlo.sine"):
    """The source of a kernel that applies an op `length` times. A long one is slow to compile."""
    names = ["%x0", *(f"%v{number}" for number in range(1, length)), "%y0"]
    lines = [f"{names[number + 1]} = {op} {names[number]} : tensor<?xf32>" for number in range(length)]
    return function(["tensor<?xf32>"], ["tensor<?xf32>"], *lines)


# This source crashes the compiler: the parser recurses on each bracket, and overflows its stack.
CRASHES = "func.func @main() attributes {deep = " + "[" * 500_000 + "]" * 500_000 + "} { return }"


def numbered(*shape, dtype=np.float32):
    return np.arange(1, 1 + int(np.prod(shape))).reshape(shape).astype(dtype)


def assert_same(got, want):
    np.testing.assert_array_equal(got, want, strict=True)


def assert_close(got, want, slack=1):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if tolerance := TOLERANCES.get(want.dtype.name):
        wide = np.complex128 if want.dtype.kind == "c" else np.float64
        np.testing.assert_allclose(
            got.astype(wide), want.astype(wide), rtol=tolerance * slack, atol=tolerance * slack / 50
        )
    else:
        assert_same(got, want)


def farm_command(*arguments, cwd=None, under=(), **environment):
    done = (run_afresh if under else run_script)([*under, FARM, *arguments], cwd, **environment)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def build_counts(*arguments, **options):
    """Run a command that builds, and return its counts of hits, compiled shards and failed shards."""
    done = farm_command(*arguments, "--json", **options)
    assert done.stdout, (done.returncode, done.stderr)
    outcome = json.loads(done.stdout)
    assert outcome["shards"] == outcome["hits"] + outcome["compiled"] + outcome["failed"]
    return outcome["hits"], outcome["compiled"], outcome["failed"]


def write_project(folder, sources, targets=("sm_80",)):
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in sources.items():
        (folder / f"{name}.mlir").write_text(source)
    (folder / "farm.toml").write_text(f'targets = {json.dumps(list(targets))}\n[[kernel]]\nsource = "*.mlir"\n')
    return folder


def with_tool_version(folder, package, version):
    """Return environment variables under which a command sees this version of the package as installed."""
    (described := folder / f"{package}-{version}.dist-info").mkdir(parents=True)
    (described / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    return {"PYTHONPATH": os.pathsep.join(map(str, (folder, ROOT)))}


def blob_path(home, digest):
    return home / "blobs" / digest[:2] / digest


def files_under(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def wait_until(condition, seconds=120):
    started = time.monotonic()
    while not (found := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, "gave up waiting"
        # Poll less often as time passes, since polling takes the CPU from the work that is being waited for.
        time.sleep(min(0.02 + waited / 10, 0.2))
    return found


def need_program(name):
    if not (path := find_program(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed: see tests/install-programs")
    return path


def rows(home, query):
    with contextlib.closing(sqlite3.connect(home / "index.sqlite", isolation_level=None)) as index:
        return index.execute(query).fetchall()


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def scalings(factors):
    return [{"name": f"k{factor}", "source": scale_by(factor)} for factor in factors]


def artifacts_of(job):
    return {(each.kernel, each.target): each.artifacts for each in job.results}


FOUR = "tensor<4xf32>"
# This computes x + y * (1, 2, 3, 4) + sum(y), so it has both a constant and a temporary. Without the reshape, the sum
# would fuse with the rest as a row's does, and need no buffer.
UPDATE = function(
    [FOUR + " {tf.aliasing_output = 0 : i32}", FOUR],
    [FOUR],
    f"%c = stablehlo.constant dense<[1.0, 2.0, 3.0, 4.0]> : {FOUR}",
    "%zero = stablehlo.constant dense<0.0> : tensor<f32>",
    f"%square = stablehlo.reshape %x1 : ({FOUR}) -> tensor<2x2xf32>",
    "%s = stablehlo.reduce(%square init: %zero) applies stablehlo.add across dimensions = [0, 1]",
    "  : (tensor<2x2xf32>, tensor<f32>) -> tensor<f32>",
    f"%m = stablehlo.multiply %x1, %c : {FOUR}",
    f"%a = stablehlo.add %x0, %m : {FOUR}",
    f"%y0 = chlo.broadcast_add %a, %s : ({FOUR}, tensor<f32>) -> {FOUR}",
)
