"""What NVRTC makes of a source, what it may read, and how its errors are reported."""

import re

import numpy as np
import pytest

import farm
from tests.support import ROOT
from tests.support.cuda import SCALE, storing, write_files
from tests.support.native import cuobjdump
from workers.languages.cuda.standard_headers import STANDARD_HEADERS
from workers.pools.local import LocalPool
from workers.spec.languages.cuda import FLAGS, Cuda
from workers.spec.messages import CompileRequest, Limits, SourceRequest
from workers.spec.options import Options

SECRET = "the_workers_own_secret"


def build(source, target="sm_80", **keywords):
    return farm.compile(source, target, language="cuda", **keywords)


def stored(source, **keywords):
    build(source, emulate=True, **keywords).launch(1, 1, out := np.zeros(1, np.int32))
    return out[0]


def test_the_metadata_maps_instantiations_to_symbols_and_describes_them(tmp_path):
    source = f"#include <cuda_fp16.h>\nnamespace ops {{ {SCALE.replace('x[i] * a', 'float(x[i]) * a')} }}"
    kernel = build(source, instantiations="ops::scale<__half, 2 + 2>")
    symbol = "_ZN3ops5scaleI6__halfLi4EEEvPKT_PS2_fi"
    assert kernel.metadata["instantiations"] == {"ops::scale<__half, 2 + 2>": symbol}
    (function,) = kernel.metadata["device_functions"]
    assert (function["name"], function["max_block_size"], function["spill_bytes"]) == (symbol, 256, 0)
    assert [(each["type"], each["dtype"], each["size"], each["is_const"]) for each in function["parameters"]] == [
        ("__half const*", "float16", 8, True),
        ("__half*", "float16", 8, False),
        ("float", "float32", 4, False),
        ("int", "int32", 4, False),
    ]
    (tmp_path / "k.cubin").write_bytes(kernel.device_binary)
    assert re.search(rf"{symbol}:\s+REG:{function['registers']} ", cuobjdump("-res-usage", tmp_path / "k.cubin"))


def test_ptx_follows_the_options_and_the_flags():
    source = "__global__ void divide(float* x) { x[0] = x[1] / x[2]; }"
    plain, flushed, fast = (
        build(source, "compute_90a", **keywords).device_binary.decode()
        for keywords in ({}, {"enable_ftz": True}, {"flags": "-use_fast_math"})
    )
    assert ".target sm_90a" in plain
    assert [re.search(r"div\.\S+", each)[0] for each in (plain, flushed, fast)] == [
        "div.rn.f32",
        "div.rn.ftz.f32",
        "div.approx.ftz.f32",
    ]


def test_options_that_cuda_does_not_read_leave_its_key_alone():
    ignored = {"tile_sizes": 64, "jit": True, "host_triple": "aarch64-linux-gnu"}
    assert build(storing(1), **ignored).key == build(storing(1)).key != build(storing(1), enable_ftz=True).key


@pytest.mark.parametrize(
    "lines",
    [
        '#include "{path}"',
        "#include <{path}>",
        '#include "../../../../../..{path}"',
        "#include <../../../../../../../../../../..{path}>",
        '#include "/cuda/include/../..{path}"',
        '#include "/proc/self/root{path}"',
        '#define PATH "{path}"\n#include PATH',
        '#include_next "{path}"',
        '#import "{path}"',
        '#embed "{path}"',
        '#line 1 "{path}"\nint @;',
        '# 1 "{path}"\nint @;',
        '#if __has_include("{path}")\n#error it sees the_workers_own_secret\n#endif\nint @;',
        '#pragma GCC dependency "{path}"\n#pragma hdrstop("{path}")\nint @;',
        '__global__ void k() {{ asm(".include \\"{path}\\""); }}',
    ],
)
def test_a_source_can_read_no_file_of_the_workers(tmp_path, lines):
    secret = write_files(tmp_path, {"secret.h": f"#error {SECRET}\n"}) / "secret.h"
    source = write_files(tmp_path, {"project/k.cu": storing(1, lines.format(path=secret))}) / "project/k.cu"
    with pytest.raises(farm.CompileError, match=r"error \[ptx\]") as raised:
        farm.compile(source, "sm_80")
    assert SECRET not in str(raised.value)


def test_a_header_beside_the_project_needs_its_folder_named(tmp_path):
    write_files(
        tmp_path, {"other/value.h": "#define VALUE 7\n", "own/k.cu": storing("VALUE", '#include "../other/value.h"')}
    )
    with pytest.raises(farm.CompileError, match=r"(?s)k\.cu:1:\d+: .*cannot open source file.*`include_dirs`"):
        farm.compile(tmp_path / "own/k.cu", "sm_80")
    assert stored(tmp_path / "own/k.cu", include_dirs=[tmp_path]) == 7


def test_line_information_reads_no_file_of_the_workers(tmp_path):
    secret = write_files(tmp_path, {"secret.h": f"// {SECRET}\n" * 9}) / "secret.h"
    kernel = build(storing(1, f'#line 1 "{secret}"'), "compute_80", flags=["-G"])
    assert str(secret).encode() in kernel.device_binary and SECRET.encode() not in kernel.device_binary


def test_the_standard_headers_give_what_device_code_uses():
    quick = [name for name, text in STANDARD_HEADERS.items() if "cuda/std" not in text and "cub" not in name]
    checks = "static_assert(sizeof(std::uint64_t) == 8 && INT32_MIN < 0 && FLT_MAX > 3e38f && UINT8_MAX == 255);"
    value = "int8_t(200) + std::floor(M_PI) + std::isinf(-INFINITY) + std::isnan(NAN)"
    assert stored(storing(value, *(f"#include <{name}>" for name in quick), checks)) == -56 + 3 + 1 + 1


def test_the_standard_headers_limits_are_numpys():
    names = {"MAX": "max", "MIN": "tiny", "TRUE_MIN": "smallest_subnormal", "EPSILON": "eps", "DIG": "precision"}
    floats = {"FLT": np.finfo("f4"), "DBL": np.finfo("f8")}
    checks = [
        f"{at}_{name} == {float(getattr(of, it)).hex()}" for at, of in floats.items() for name, it in names.items()
    ]
    checks += [f"{at}_MIN_EXP == {of.minexp + 1} && {at}_MAX_EXP == {of.maxexp}" for at, of in floats.items()]
    for name, size in {"SHRT": 2, "INT": 4, "LONG": 8, "INT8": 1, "INT_LEAST16": 2, "INT64": 8, "INTPTR": 8}.items():
        checks += [f"{name}_MIN + 1 == {np.iinfo(f'i{size}').min + 1}", f"U{name}_MAX == {np.iinfo(f'u{size}').max}u"]
    checks += [
        "UINT64_C(1) << 63 == SIZE_MAX / 2 + 1",
        "offsetof(int2, y) == 4",
        "std::clamp(9, 1, std::max(2, 3)) == 3",
    ]
    includes = [f"#include <{name}>" for name in ("cfloat", "cstdint", "algorithm")]
    assert build(storing(1, *includes, *(f"static_assert({each});" for each in checks))).functions == ["store"]


def test_what_nvcc_gives_without_an_include_needs_none():
    value = "uint(INT_MAX) / (int64_t(1) << 30) + int(M_PI) + std::isinf(-INFINITY) + std::sqrt(16.f)"
    # A source that was written for NVRTC declares some of these itself.
    assert stored(storing(value, "typedef long long int64_t;", "#define M_PI 3.14")) == 1 + 3 + 1 + 4


@pytest.mark.exhaustive
@pytest.mark.parametrize("order", [1, -1])
def test_the_toolchains_headers_can_be_included_with_the_standard_ones(order):
    names = """cuda_runtime.h cuda.h cuda_fp16.h cuda_bf16.h cuda_fp8.h mma.h cooperative_groups.h
        cooperative_groups/reduce.h cuda/std/cstdint cuda/std/cmath cuda/std/cfloat
        cuda/atomic cuda/barrier cuda/pipeline cub/block/block_reduce.cuh"""
    includes = [f"#include <{name}>" for name in [*names.split(), *STANDARD_HEADERS][::order]]
    value = "std::is_same_v<int32_t, cuda::std::int32_t> + std::numeric_limits<int8_t>::max() + std::move(CHAR_BIT)"
    assert stored(storing(value, *includes)) == 1 + 127 + 8


@pytest.mark.exhaustive
def test_nvrtc_takes_every_flag_that_is_listed():
    samples = {"--std": "=c++20", "--maxrregcount": "=64", "--Ofast-compile": "=min", "--ptxas-options": "=-O1"}
    for name, pattern in FLAGS.items():
        value = samples.get(name, "=false" if "false" in pattern else "=177" if pattern else "")
        assert build(storing(1), "sm_100", flags=[name + value]).functions == ["store"]


def test_equal_keys_give_equal_bytes_whatever_a_process_compiled_before():
    """Internal names, the date and a precompiled header could each make them differ."""
    lines = storing("hidden++", "#include <cuda_fp16.h>", "namespace { __device__ int hidden; }")
    source = f"{lines}__device__ char stamp[] = __DATE__ __TIME__ __FILE__;\n{SCALE}".encode()
    compiles = [
        CompileRequest.of(target, Options(language=Cuda(instantiations=(name,), flags=("-lineinfo",))))
        for target, name in [("sm_80", "scale<int, 1>"), ("compute_80", "scale<int, 1>"), ("sm_80", "scale<int, 2>")]
    ]
    built = []
    for order in (1, -1):
        pool = LocalPool(1, Limits())
        try:
            built.append(
                pool.run(SourceRequest(source=source, compiles=compiles[::order], dump_stages=True)).outcomes[::order]
            )
        finally:
            pool.close()
    for first, second in zip(*built, strict=True):
        assert (first.failure, first.artifacts, first.metadata) == (None, second.artifacts, second.metadata)
        assert "using precompiled header" in first.dumps["01-device.txt"]
    assert b"Jan  1 197000:00:00kernel.cu\0" in built[0][0].artifacts["cubin"]


def test_a_file_as_windows_saves_it_has_the_same_key(tmp_path):
    files = {"k.cu": storing("VALUE", '#include "value.h"', "// caf\xe9"), "value.h": "#define VALUE \\\n 7 // \xb5s\n"}
    write_files(tmp_path / "plain", {name: text.encode() for name, text in files.items()})
    write_files(
        tmp_path / "marked", {name: text.replace("\n", "\r\n").encode("utf-8-sig") for name, text in files.items()}
    )
    write_files(tmp_path / "latin", {name: text.encode("latin-1") for name, text in files.items()})
    plain, marked, latin = (farm.compile(tmp_path / each / "k.cu", "sm_80") for each in ("plain", "marked", "latin"))
    assert plain.key == marked.key and plain.device_binary == latin.device_binary
    with pytest.raises(farm.CompileError, match="Save it as UTF-8"):
        build(storing(1).encode("utf-16"))


@pytest.mark.parametrize(
    ("files", "keywords", "message"),
    [
        (
            {"k.cu": "\n" + storing("absent")},
            {},
            r'k\.cu:2:42: error \[ptx\]: identifier "absent" is undefined\n  2 \| __g',
        ),
        (
            {"k.cu": '#include "a/b.h"', "a/b.h": '#include "../c.h"', "c.h": "\n\nint @;"},
            {},
            r"/c\.h:3:5: error .*\n  3 \| int @;\n    \|     \^",
        ),
        (
            {"k.cu": 'template <int N> __global__ void k() {\n  static_assert(N < 4, "too wide");\n}'},
            {"instantiations": "k<9>"},
            r"(?s)k\.cu:2:3: .*too wide.*N=9",
        ),
        ({"k.cu": SCALE}, {"instantiations": "scale<flaot, 1>"}, r"k\.cu: .*instantiation `scale<flaot, 1>`: .*flaot"),
        ({"k.cu": "#include <vector>"}, {}, r"(?s)k\.cu:1:.*#ifndef __CUDACC_RTC__"),
        ({"k.cu": storing(1) + "void run() { store<<<1, 1>>>(0); }"}, {}, r"(?s)k\.cu:2:.*#ifndef __CUDACC_RTC__"),
        ({"k.cu": SCALE}, {}, r"(?s)no `__global__` function.*`instantiations`"),
        ({"k.cu": storing("s[*out]++", "__shared__ int s[99999];")}, {}, "too much shared data"),
    ],
)
def test_an_error_names_its_file_and_line(tmp_path, files, keywords, message):
    with pytest.raises(farm.CompileError, match=message):
        farm.compile(write_files(tmp_path, files) / "k.cu", "sm_80", **keywords)


def test_the_examples_matmul_gives_numpys_values():
    folder, random = ROOT / "examples/cuda", np.random.default_rng(0)
    keys = {"include_dirs": [folder / "include"], "defines": {"RELU": 1}, "instantiations": "matmul<__half, 2, 1>"}
    a, b = (random.integers(-4, 5, shape).astype(np.float16) for shape in ((35, 11), (11, 17)))
    build(folder / "matmul.cu", emulate=True, **keys).launch(
        (2, 2), 256, a, b, c := np.ones((35, 17), "f2"), 35, 17, 11
    )
    np.testing.assert_array_equal(c, np.maximum(a @ b, 0))
