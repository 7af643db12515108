"""What can be told of GPU code without a GPU."""

import io
import re

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

import farm
from farm.project.manifest import read_manifest
from tests.support import ADD, ROOT, assert_same, farm_command, function, numbered, one_op, tf_op
from workers.spec.targets import TARGETS

LIBRARY = {kernel.name: kernel for kernel in read_manifest(ROOT / "examples/tensorflow")}
EM_CUDA, EM_AMDGPU = 190, 224


def assembly(capsys, source, target, **options):
    """PTX, or the optimized LLVM IR of an AMD target."""
    farm.compile(source, target, **{"print_ptx" if target.startswith("sm") else "print_llvmir": True}, **options)
    return capsys.readouterr().err


def amd_assembly(tmp_path, source, *flags):
    (tmp_path / "k.mlir").write_bytes(source)
    command = ["compile", tmp_path / "k.mlir", "-t", "gfx942", "--dump-stages", tmp_path, *flags]
    assert farm_command(*command).returncode == 0
    return next((tmp_path / "k/gfx942").glob("*.s")).read_text()


@pytest.mark.parametrize("name", [name for name, each in TARGETS.items() if each.kind in ("cubin", "ptx", "hsaco")])
def test_every_gpu_target_gives_an_image_for_itself(name):
    program = farm.compile(one_op("stablehlo.tanh", ["tensor<?xf16>"], "tensor<?xf16>"), name)
    image, (described,) = program.device_binary, program.metadata["device_functions"]
    if name.startswith("compute_"):
        assert re.search(rf"^\.target sm_{name[8:]}$", image.decode(), re.MULTILINE)
        assert f".entry {described['name']}(" in image.decode()
        return
    symbols = ELFFile(io.BytesIO(image)).get_section_by_name(".symtab")
    assert symbols.get_symbol_by_name(described["name"])
    assert (described["registers"] > 0, described["spill_bytes"], described["shared_memory"]) == (True, 0, 0)
    if name.startswith("sm_"):
        assert image[18] == EM_CUDA
        assert int(name[3:].rstrip("af")) in image[48:50]
    else:
        assert image[18] == EM_AMDGPU
        assert f"amdgcn-amd-amdhsa--{name}".encode() in image


@pytest.mark.parametrize("as_in_library", [False, True])
@pytest.mark.parametrize("name", ["add_v2_f32_f32", "tanh_f16_f16"])
def test_accesses_are_128_bits_wide_and_nothing_spills(name, as_in_library, capsys, tmp_path):
    kernel = LIBRARY[name]
    chosen = kernel.shards["sm_80"]
    options = {"tile_sizes": chosen.tile_sizes, "unroll_factors": chosen.unroll_factors} if as_in_library else {}
    ptx = assembly(capsys, kernel.source, "sm_80", **options)
    wide = r"(v4\.[bfu]32|v2\.[bfu]64)"
    assert re.search(rf"ld\.global(\.nc)?\.{wide}", ptx)
    assert re.search(rf"st\.global\.{wide}", ptx)
    amd = amd_assembly(tmp_path, kernel.source, *(f"--{key}={value[0]}" for key, value in options.items()))
    assert "global_load_dwordx4" in amd
    assert "global_store_dwordx4" in amd
    for gpu in ("sm_80", "sm_90", "gfx90a", "gfx942"):
        for each in farm.compile(kernel.source, gpu, **options).metadata["device_functions"]:
            assert (each["spill_bytes"], each["stack_bytes"]) == (0, 0)


def test_a_static_bias_is_loaded_wide_too(capsys):
    source = one_op("tf.AddV2", ["tensor<?x512xf32>", "tensor<512xf32>"], "tensor<?x512xf32>")
    assert len(re.findall(r"ld\.global\.nc\.(v4\.b32|v2\.b64)", assembly(capsys, source, "sm_80"))) == 2
    assert_same(farm.compile(source, "sim")(numbered(3, 512), numbered(512)), numbered(3, 512) + numbered(512))


@pytest.mark.parametrize("enable_ftz", [False, True])
def test_division_and_square_root_keep_full_precision(enable_ftz, capsys):
    vector = "tensor<?xf32>"
    source = function(
        [vector] * 2, [vector], f"%q = stablehlo.divide %x0, %x1 : {vector}", f"%y0 = stablehlo.sqrt %q : {vector}"
    )
    ptx = assembly(capsys, source, "sm_80", enable_ftz=enable_ftz)
    mode = "rn.ftz" if enable_ftz else "rn"
    assert set(re.findall(r"\b(?:div|sqrt)\.\S+", ptx)) == {f"div.{mode}.f32", f"sqrt.{mode}.f32"}


def test_amd_division_is_exact_and_ftz_sets_the_kernels_mode(tmp_path):
    source = tf_op("Div").encode()
    kept, flushed = amd_assembly(tmp_path, source), amd_assembly(tmp_path, source, "--enable-ftz")
    assert "v_div_fixup_f32" in kept
    assert set(re.findall(r"float_denorm_mode_32 (\d)", kept)) == {"3"}
    assert set(re.findall(r"float_denorm_mode_32 (\d)", flushed)) == {"0"}


@pytest.mark.parametrize("target", ["host", "sim", "sm_80", "gfx942"])
def test_ftz_flushes_f32_and_only_f32(target):
    tiny = np.array([1e-20, -1e-20])
    for element, dtype, x, flushes in (("f32", np.float32, tiny, True), ("f64", np.float64, tiny * 1e-140, False)):
        x = x.astype(dtype)
        assert_same(farm.compile(tf_op("Mul", element), target, emulate=True)(x, abs(x)), x * abs(x))
        got = farm.compile(tf_op("Mul", element), target, enable_ftz=True, emulate=True)(x, abs(x))
        assert (got == 0).tolist() == [flushes] * 2
        assert np.signbit(got).tolist() == [False, True]


def test_kernels_declare_their_block_size_and_what_is_known_of_their_buffers(capsys):
    ptx = assembly(capsys, ADD, "sm_80", tile_sizes=[128])
    assert ".maxntid 128" in ptx
    assert not re.search(r"^\s*\.(loc|file)\b", ptx, re.MULTILINE)
    amd = assembly(capsys, ADD, "gfx942", tile_sizes=[128])
    assert '"amdgpu-flat-work-group-size"="128,128"' in amd
    assert re.search(r"ptr addrspace\(1\) noalias [^,]*align 16", amd)


@pytest.mark.parametrize(
    ("options", "grid", "block"),
    [
        ({}, 10, 256),
        ({"tile_sizes": [64], "unroll_factors": [2]}, 79, 64),
        ({"tile_sizes": "100", "unroll_factors": 3}, 34, 100),
        ({"tile_sizes": [1024], "unroll_factors": ["32B"]}, 2, 1024),
        ({"device": {"max_threads_per_block": 32}}, 79, 32),
        ({"device": {"max_blocks": 3}}, 3, 256),
        ({"device": {"cores": 1}}, 8, 256),
    ],
)
def test_options_and_the_device_shape_the_launch(options, grid, block):
    program, x = farm.compile(ADD, "sim", **options), numbered(10_007)
    assert_same(program(x, x), x + x)
    assert [launch[1:] for launch in program.launches] == [((grid, 1, 1), (block, 1, 1))]


def test_a_small_static_kernel_takes_whole_warps_and_no_more():
    source = one_op("stablehlo.abs", ["tensor<8xf32>"], "tensor<8xf32>")
    sizes = [farm.compile(source, name).metadata["device_functions"][0]["block_size"] for name in ("sim", "sim64")]
    assert sizes == [32, 64]


def test_one_host_library_serves_every_gpu_whatever_its_schedule():
    programs = [farm.compile(ADD, "sm_80"), farm.compile(ADD, "gfx942", tile_sizes=[512]), farm.compile(ADD, "sim")]
    assert len({program.metadata["artifacts"]["host"] for program in programs}) == 1


@pytest.mark.parametrize("gpu", ["sm_80", "compute_80", "gfx942", "sim"])
def test_a_program_that_returns_its_argument_has_no_device_function(gpu):
    assert (
        farm.compile("func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> { return %x : tensor<?xf32> }", gpu).metadata[
            "device_functions"
        ]
        == []
    )


@pytest.mark.parametrize(("name", "options"), [("aarch64", {}), ("sm_90", {"host_triple": "aarch64-linux-gnu"})])
def test_host_code_can_be_for_another_cpu(name, options, tmp_path):
    farm.compile(tf_op("Pow", "bf16"), name, **options).save(tmp_path)
    files = [path for path in tmp_path.iterdir() if path.suffix in (".so", ".o")]
    assert {ELFFile(io.BytesIO(path.read_bytes()))["e_machine"] for path in files} == {"EM_AARCH64"}


@pytest.mark.parametrize("gpu", ["compute_80", "gfx942"])
def test_bits_are_counted_on_a_gpu(gpu):
    types = ["tensor<?xi8>", "tensor<?xui64>"]
    lines = [
        line
        for at, type_ in enumerate(types)
        for line in (
            f"%z{at} = stablehlo.count_leading_zeros %x{at} : {type_}",
            f"%y{at} = stablehlo.popcnt %z{at} : {type_}",
        )
    ]
    inputs = [np.array([0, 1, 3, 31, -1]).astype(dtype) for dtype in ("i1", "u8")]
    narrow, wide = farm.compile(function(types, types, *lines), gpu, emulate=True)(*inputs)
    assert (narrow.tolist(), wide.tolist()) == ([1, 3, 2, 2, 0], [1, 6, 5, 5, 0])


@pytest.mark.parametrize("target", ["sm_80", "gfx942", "sim"])
def test_a_program_that_only_copies_has_no_device_binary(target):
    reshape = "%y0 = stablehlo.reshape %x0 : (tensor<6xf32>) -> tensor<2x3xf32>"
    program = farm.compile(function(["tensor<6xf32>"], ["tensor<2x3xf32>"], reshape), target)
    assert (program.device_binary, program.metadata["device_functions"]) == (b"", [])
    if target == "sim":
        values = np.arange(6, dtype=np.float32)
        assert_same(program(values), values.reshape(2, 3))
