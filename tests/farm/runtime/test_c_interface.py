"""A C program drives a built object through the declarations that docs/artifacts.md prints."""

import re
import subprocess

import farm
from tests.support import ROOT, function, need_program
from tests.workers.compiler.xla import random, text_of

ANY = "tensor<*xf32>"
# Eight buffers without reuse or forwarding: the constant, the product, four transposes and two results.
SOURCE = function(
    ["tensor<6xf32>", ANY],
    ["tensor<6xf32>", ANY],
    "%c = stablehlo.constant dense<[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]> : tensor<6xf32>",
    "%v0 = stablehlo.multiply %x0, %c : tensor<6xf32>",
    *(
        line
        for step in range(4)
        for line in (
            f"%g{step} = stablehlo.reshape %v{step} : (tensor<6xf32>) -> tensor<2x3xf32>",
            f"%t{step} = stablehlo.transpose %g{step}, dims = [1, 0] : (tensor<2x3xf32>) -> tensor<3x2xf32>",
            f"%v{step + 1} = stablehlo.reshape %t{step} : (tensor<3x2xf32>) -> tensor<6xf32>",
        )
    ),
    "%y0 = stablehlo.negate %v4 : tensor<6xf32>",
    f'%y1 = "tf.Pow"(%y0, %x1) : (tensor<6xf32>, {ANY}) -> {ANY}',
)
CALLBACKS = r"""
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
FarmEntry farm_main_run;
static int live, made;
static void *allocate(void *c, int64_t bytes) { live++, made++; return malloc(bytes); }
static void release(void *c, void *data) { live--; free(data); }
static int32_t copy(void *c, void *to, const void *from, int64_t bytes, int32_t way) {
  return !memcpy(to, from, bytes);
}
static void report(void *c, int32_t code, const char *message) { printf("%s %d: %s\n", (char *)c, code, message); }
"""
PROGRAM = r"""
static void run(FarmRuntime *runtime, FarmTensor x, FarmTensor y) {
  FarmTensor arguments[2] = {x, y}, results[2];
  live = made = 0;
  int32_t status = farm_main_run(runtime, NULL, arguments, results);
  if (!status) printf("%g %g, %d made, ", ((float *)results[0].data)[5], ((float *)results[1].data)[5], made);
  printf("status %d, %d live\n", status, live);
}

int main(void) {
  _Alignas(16) float data[8] = {2, 2, 2, 2, 2, 2, 2, 2};
  /* As a runtime that was written before there was `read`. */
  FarmRuntime runtime = {1, offsetof(FarmRuntime, read), "error", allocate, release, copy, NULL, report, NULL};
  FarmTensor six = {data, 1, {6}};
  run(&runtime, six, (FarmTensor){data, 0});
  run(&runtime, six, (FarmTensor){data, 1, {4}});
  run(&runtime, six, (FarmTensor){data + 1, 0});
  run(&runtime, six, (FarmTensor){data, 1000});
  runtime.version = 2;
  run(&runtime, six, six);
}
"""
LARGE_SUM = r"""
_Alignas(16) static float data[1 << 21];
int main(void) {
  for (int at = 0; at < 1 << 21; at++) data[at] = at % 2;
  FarmRuntime runtime = {1, offsetof(FarmRuntime, read), "error", allocate, release, copy, NULL, report, NULL};
  FarmTensor argument = {data, 1, {1 << 21}}, result;
  if (!farm_main_run(&runtime, NULL, &argument, &result)) printf("%.0f\n", *(float *)result.data);
}
"""


def printed_by(source, tmp_path, main=PROGRAM, *flags):
    need_program("cc")
    program = farm.compile(source)
    program.save(tmp_path)
    (declarations,) = re.findall(r"```c\n(.*?)```", (ROOT / "docs/artifacts.md").read_text(), re.DOTALL)
    (tmp_path / "main.c").write_text(declarations + CALLBACKS + main)
    subprocess.run(["cc", "main.c", f"{program.target}.o", "-lm", *flags, "-o", "main"], cwd=tmp_path, check=True)
    return subprocess.check_output(tmp_path / "main", text=True).splitlines()


def test_a_runtime_without_the_later_callbacks_is_told_when_a_program_needs_one(tmp_path):
    calls_out = SOURCE.replace("stablehlo.negate %v4 :", "stablehlo.custom_call @mine(%v4) : (tensor<6xf32>) ->")
    assert printed_by(calls_out, tmp_path)[:2] == [
        "error 3: the runtime's table has 72 bytes, and this program needs 88: it uses `read` or `call`",
        "status 3, 0 live",
    ]


def test_the_object_links_runs_reuses_buffers_and_frees_them_on_every_path(tmp_path):
    assert printed_by(SOURCE, tmp_path) == [
        "-12 144, 4 made, status 0, 2 live",
        "error 1: tf.Pow: the shapes [6] and [4] do not broadcast",
        "status 1, 0 live",
        "error 1: argument 1 does not start at a multiple of 16 bytes",
        "status 1, 0 live",
        "error 1: argument 1 has a negative size, or a rank that is not from 0 to 64",
        "status 1, 0 live",
        "error 3: the runtime's table has version 2, and this program needs 1",
        "status 3, 0 live",
    ]


def test_a_program_that_lacks_the_thread_functions_links_and_works_alone(tmp_path):
    # A wrapped symbol that nothing defines is missing, as these are without libpthread before glibc 2.34.
    missing = [f"-Wl,--wrap={name}" for name in ("pthread_create", "sem_init")]
    source = text_of(lambda x: x.sum(), random(9), shapes=["n"])
    assert printed_by(source, tmp_path, LARGE_SUM, *missing) == [str(2**20)]
