"""Linked models: their kernels for every vendor, and their weights, in the object or in files."""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support import FARM, ROOT, farm_command, function, sha256, write_project
from tests.support.native import cc, leak_checked, nvidia_images, output_of, stand_in_drivers, symbols

# Nine weights of this width are too many to embed, and the stand-in driver has real memory for each.
WIDTH = 501
ROW, SQUARE = f"tensor<1x{WIDTH}xf32>", f"tensor<{WIDTH}x{WIDTH}xf32>"
ACTIVATIONS = [("tanh", np.tanh), ("sine", np.sin), ("cosine", np.cos)]
LAYERS = {"large": 9, "small": 3, "later": 9}
WEIGHTS = [np.random.default_rng(seed).normal(0, 0.05, (WIDTH, WIDTH)).astype(np.float32) for seed in range(9)]
DIGESTS = [sha256(weight.tobytes()) for weight in WEIGHTS]
MANIFEST = """targets = ["x86-64-v3", "compute_75", "sm_80", "gfx942"]
[[kernel]]
source = "large.mlir"
[[kernel]]
source = "small.mlir"
entry = "small"
[[kernel]]
source = "large.mlir"
name = "later"
targets = ["x86-64-v3"]
jit = true
"""


def write_model(path, weights, entry="main"):
    """Write a model whose results are its output and its last weight, and the file of its weights."""
    lines, last = [], len(weights) - 1
    for at in range(len(weights)):
        weight, output = ("%y1", "%y0") if at == last else (f"%w{at}", f"%x{at + 1}")
        lines += [
            f"{weight} = stablehlo.constant dense_resource<w{at}> : {SQUARE}",
            f"%p{at} = stablehlo.dot %x{at}, {weight} : ({ROW}, {SQUARE}) -> {ROW}",
            f"{output} = stablehlo.{ACTIVATIONS[at % 3][0]} %p{at} : {ROW}",
        ]
    path.write_text(function([ROW], [ROW, SQUARE], *lines).replace("@main", f"@{entry}"))
    np.savez(path.with_suffix(".npz"), **{f"w{at}": weight for at, weight in enumerate(weights)})


def output_for(name):
    row = np.ones(WIDTH)
    for at, weight in enumerate(WEIGHTS[: LAYERS[name]]):
        row = ACTIVATIONS[at % 3][1](row @ weight)
    return pytest.approx(row[0], abs=1e-4)


def checksum_for(name):
    return int(WEIGHTS[LAYERS[name] - 1].view(np.uint32).sum(dtype=np.uint32))


def assert_right(said, *names):
    given = re.findall(r"(?m)^gives \S+ (\S+) (\d+)$", said)
    wanted = [(output_for(name), checksum_for(name)) for name in names for _ in range(2)]
    assert [(float(output), int(checksum)) for output, checksum in given] == wanted, said


@pytest.fixture(scope="module")
def linked(tmp_path_factory):
    project = tmp_path_factory.mktemp("models")
    write_model(project / "large.mlir", WEIGHTS)
    write_model(project / "small.mlir", WEIGHTS[:3], "small")
    (project / "farm.toml").write_text(MANIFEST)
    done = farm_command("build", project, "-o", project / "out", "--link", folder := project / "c")
    assert done.returncode == 0, done.stderr
    shutil.copy(Path(__file__).with_name("model_caller.c"), folder)
    cc("-g", "-c", "farm.c", "model_caller.c", cwd=folder)
    cc("model_caller.o", "farm.o", "-L.", "-lfarm", "-lm", "-o", "caller", cwd=folder)
    stand_in_drivers(folder)
    return folder


@pytest.fixture
def call(linked):
    def run(*names, device="", under=output_of, program=linked / "caller", **environment):
        drivers = linked / ("none" if not device else "cuda" if device.startswith("sm") else "hip")
        return under(program, *names, LD_LIBRARY_PATH=str(drivers), DEVICE=device, FARM_COMMAND=FARM, **environment)

    return run


def test_the_folder_lists_the_weights_and_shares_them_with_the_build_folder(linked):
    listed = json.loads((linked / "link.json").read_text())
    assert listed["files"] == {name: sha256((linked / name).read_bytes()) for name in listed["files"]}
    assert {path.name for path in (linked / "weights").iterdir()} == set(DIGESTS)
    assert all((linked / "weights" / each).samefile(linked.parent / "out/large/weights" / each) for each in DIGESTS)
    large, small = listed["kernels"]["large"], listed["kernels"]["small"]
    assert large["weights"][8] == {"name": "w8", "dtype": "float32", "shape": [WIDTH, WIDTH], "digest": DIGESTS[8]}
    assert (large["embeds_weights"], small["embeds_weights"]) == (False, True)
    assert (linked / "farm_large.o").stat().st_size < WEIGHTS[0].nbytes
    assert nvidia_images(linked / "farm_large.o") == ["sm_75.ptx", "sm_80.cubin"]
    assert symbols(linked / "farm_large.o", "--defined-only", "--no-weak") == {"farm_kernel_large"}


def test_a_cpu_maps_each_file_once_for_all_threads_and_lets_go_of_it(call):
    said = call("large", "small", "large", "large", THREADS="1")
    assert_right(said, "large", "small", "large", "large")
    assert re.findall(r"mapped (\d+)", said) == ["9", "0"]


@pytest.mark.parametrize(("device", "target"), [("sm_80", "sm_80"), ("sm_90", "compute_75"), ("gfx942", "gfx942")])
def test_a_gpu_gets_each_weight_once_when_it_is_loaded(call, device, target):
    said = call("small", "large", "large", device=device)
    loading, running = said.split("loaded\n")
    assert (loading.count("upload"), re.findall(r"mapped (\d+)", said)) == (9, ["0", "0"])
    assert not any("upload" in run for run in re.findall(r"(?s)<run>.*?</run>", running))
    wanted = [(target, str(checksum_for(name))) for name in ("small", "large", "large") for _ in range(2)]
    assert re.findall(r"gives (\S+) \S+ (\d+)", said) == wanted
    assert said.count("allocate\n") == said.count("free\n")


def test_each_device_has_its_own_copy_and_loading_leaves_a_capture_open(call):
    said = call("small", "small", device="gfx942,gfx942", APART="1", CAPTURE="1", under=leak_checked)
    assert (said.partition("loaded")[0].count("upload on 5"), said.count(f" {checksum_for('small')}\n")) == (6, 4)


def test_weights_that_do_not_fit_the_device_are_an_error_that_leaks_nothing(call):
    said = call("large", device="sm_80", under=leak_checked, MEMORY=str(2 * WEIGHTS[0].nbytes))
    assert "error 2: cannot put the weight 'w2' of large, of 1004004 bytes, on the device: allocating failed" in said
    assert said.count("allocate\n") == said.count("free\n") == 2


def test_a_jit_kernel_runs_what_it_compiles_on_the_weights_that_it_loaded(call):
    assert_right(call("later"), "later")


def test_weights_are_found_beside_the_library_or_where_the_user_says(call, linked, tmp_path):
    moved = shutil.copy(linked / "caller", tmp_path)
    assert_right(said := call("small", "large", program=moved), "small")
    assert f"error 8: {tmp_path}/weights/{DIGESTS[0]}, the weight 'w0' of large, cannot be opened: No such" in said
    assert_right(call("large", program=moved, FARM_WEIGHTS=str(linked / "weights")), "large")
    assert_right(call("large", program=moved, FARM_WEIGHTS="/nowhere", FOLDER=str(linked / "weights")), "large")
    libraries = [linked / f"libfarm_{name}.so" for name in LAYERS]
    cc("model_caller.o", "farm.o", *libraries, "-o", tmp_path / "dynamic", cwd=linked)
    assert_right(call("large", program=tmp_path / "dynamic"), "large")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path, data: path.write_bytes(data[:-4]), "has 1004000 bytes, and should have 1004004"),
        (lambda path, data: path.write_bytes(data[:-1] + b"!"), "is damaged: its SHA-256 is not its name"),
        (lambda path, data: os.mkfifo(path), "is not a regular file"),
    ],
    ids=["cut short", "changed", "a pipe"],
)
def test_a_bad_file_is_named_with_its_tensor(call, linked, tmp_path, spoil, cause):
    folder = shutil.copytree(linked / "weights", tmp_path / "weights", copy_function=os.symlink)
    (path := folder / DIGESTS[1]).unlink()
    spoil(path, WEIGHTS[1].tobytes())
    wanted = [f"error 8: {path}, the weight 'w1' of large, {cause}", "loaded", "mapped 0", "mapped 0"]
    assert call("large", FOLDER=str(folder)).splitlines() == wanted


def test_a_damaged_weight_inside_the_object_is_refused(call, linked, tmp_path):
    start = WEIGHTS[2].tobytes()[:64]
    (damaged := tmp_path / "damaged").write_bytes((linked / "caller").read_bytes().replace(start, bytes(64)))
    damaged.chmod(0o755)
    assert call("small", program=damaged).startswith("error 5: the weight 'w2' inside small is damaged\n")


HASHER = r"""
#include "farm.c"
int main(int count, char **digests) {
  unsigned char bytes[256];
  for (int at = 0; at < 256; at++) bytes[at] = 255 - at;
  for (int at = 1; at < count; at++) putchar('0' + has_sha256(bytes, at - 1, digests[at]));
}
"""


def test_the_runtimes_sha256_is_right_for_every_length_of_the_last_block(linked):
    (linked / "hasher.c").write_text(HASHER)
    cc("hasher.c", "-o", "hasher", cwd=linked)
    digests = [hashlib.sha256(bytes(range(255, 255 - length, -1))).hexdigest() for length in range(200)]
    # Valgrind hides the processor's SHA extensions, so it runs the portable code.
    for run in (output_of, leak_checked):
        assert run(linked / "hasher", *digests, digests[0]) == "1" * 200 + "0"


OWN_RUNTIME = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
FarmEntry farm_main_run, farm_small_run;
static void *allocate(void *context, int64_t bytes) { return malloc(bytes); }
static void release(void *context, void *data) { free(data); }
static int32_t copy(void *context, void *to, const void *from, int64_t bytes, int32_t way) {
  return !memcpy(to, from, bytes);
}
static void report(void *context, int32_t code, const char *message) { puts(message); }
int main(int count, char **files) {
  _Alignas(16) static float ones[WIDTH], values[9][(WIDTH * WIDTH + 3) / 4 * 4];
  const void *weights[9];
  for (int at = 0; at < WIDTH; at++) ones[at] = 1;
  for (int at = 0; at < 9; at++) weights[at] = values[at];
  for (int at = 0; at < 9; at++) fread(values[at], sizeof(float), WIDTH * WIDTH, fopen(files[at + 1], "r"));
  FarmRuntime runtime = {1, sizeof runtime, NULL, allocate, release, copy, NULL, report, .weights = weights};
  FarmTensor argument = {ones, 2, {1, WIDTH}}, results[2];
  if (!farm_main_run(&runtime, NULL, &argument, results)) printf("%.9g\n", *(float *)results[0].data);
  if (!farm_small_run(&runtime, NULL, &argument, results)) printf("%.9g\n", *(float *)results[0].data);
}
"""


def test_the_plain_objects_of_two_models_that_share_kernels_link_into_one_program(linked, tmp_path):
    objects = [linked.parent / "out" / name / "x86-64-v3.o" for name in ("large", "small")]
    kernels = [set(re.findall(rb"farm_\w+_[0-9a-f]{16}\0", path.read_bytes())) for path in objects]
    assert len(kernels[0] & kernels[1]) >= 3
    (declarations,) = re.findall(r"```c\n(.*?)```", (ROOT / "docs/artifacts.md").read_text(), re.DOTALL)
    (tmp_path / "main.c").write_text(declarations + OWN_RUNTIME)
    cc("main.c", *objects, f"-DWIDTH={WIDTH}", "-lm", "-o", "main", cwd=tmp_path)
    said = output_of(tmp_path / "main", *(linked / "weights" / digest for digest in DIGESTS))
    assert list(map(float, said.split())) == [output_for("large"), output_for("small")]


def test_new_weights_replace_the_old_files_and_a_damaged_file_is_written_again(linked, tmp_path):
    project = write_project(tmp_path / "project", {"large": ""}, ["x86-64-v3"])

    def link(weights):
        write_model(project / "large.mlir", weights)
        outcome = json.loads(farm_command("build", project, "--link", tmp_path / "c", "--json").stdout)
        return outcome["compiled"], {path.name: sha256(path.read_bytes()) for path in tmp_path.glob("c/weights/*")}

    assert link(WEIGHTS) == (0, {digest: digest for digest in DIGESTS})
    (tmp_path / "c/weights" / DIGESTS[1]).write_bytes(b"damaged")
    new = sha256((-WEIGHTS[0]).tobytes())
    assert link([-WEIGHTS[0], *WEIGHTS[1:]]) == (0, {digest: digest for digest in (new, *DIGESTS[1:])})
    assert new.encode() in (tmp_path / "c/farm_large.o").read_bytes()
