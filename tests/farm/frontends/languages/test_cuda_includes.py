"""Which headers the client finds that a shard reads. The system's C preprocessor is the reference."""

import random
import re
import subprocess
from pathlib import Path

import pytest

from farm.frontends.cuda.includes import TOOLCHAIN_MACRO
from farm.frontends.languages.kernels import kernels_by_keywords
from tests.support import need_program
from tests.support.cuda import write_files
from workers.languages.cuda.standard_headers import STANDARD_HEADERS
from workers.spec.languages.cuda import Cuda
from workers.spec.toolchain import file_in_package

EMPTY = dict.fromkeys(["a.h", "b.h", "c.h"], "")


def settings(folder, target="sm_80", source="k.cu", **keys):
    keys["include_dirs"] = [folder / each for each in keys.get("include_dirs", ())]
    (kernel,) = kernels_by_keywords(Cuda, folder / source, [target], keys)
    return kernel.shards[target].language


def either(condition, *before):
    return "\n".join([*before, f"#if {condition}", '#include "a.h"', "#else", '#include "b.h"', "#endif"])


@pytest.mark.parametrize(
    ("source", "read"),
    [
        (either("WIDTH == 8"), "a"),
        (either("defined UNSET || UNSET"), "b"),
        (either("__CUDA_ARCH__ >= 900"), "b"),
        (either("__cplusplus >= 201703L and not defined(UNSET) ? 0x10 / -3 == -5 : 0"), "a"),
        (either("AT_LEAST(WIDTH, 2 + 2)", "#define AT_LEAST(x, y) ((x) >= (y))"), "a"),
        (
            either("COUNT(a, b) == 2", "#define THIRD(a, b, c, ...) c", "#define COUNT(...) THIRD(__VA_ARGS__, 2, 1)"),
            "a",
        ),
        (either("X", "#define X 1", "#undef X"), "b"),
        (either("X", "#define X X"), "ab"),
        (either('__has_include("c.h")'), "ac"),
        # The toolchain decides these, so both branches count.
        (either("CUDART_VERSION > 12000"), "ab"),
        (either("__has_include(<mma.h>)"), "ab"),
        (either("-1 < 0u"), "ab"),
        (either("WIDTH < 8 && __has_builtin(__builtin_trap)"), "b"),
        (either("NEW", "#ifdef __CUDA_FP8_TYPES_EXIST__", "#define NEW 1", "#endif"), "ab"),
        (either("X > 0", "#if CUDA_VERSION", "#define X 1", "#else", "#define X 2", "#endif"), "a"),
        ('#if INT_MAX > 9\n#define H "a.h"\n#else\n#define H "c.h"\n#endif\n#include H', "ac"),
        ("#define TEXT(x) #x\n#define NAME(x) TEXT(x.h)\n#define CAT(x, y) x##y\n#include NAME(CAT(, c))", "c"),
        ('// #include "a.h"\n/*\n#include "b.h" */ # /* here */ inc\\\nlude "c.h"', "c"),
        ('auto s = R"x(\n#include "a.h"\n)x"; auto t = "/*"; int n = 1\'0; char c = \'"\';\n#include "b.h" // */', "b"),
        ('#if 0\nit\'s unused\n#include "a.h"\n#elif 1\n#include "b.h"\n#else\n#include "c.h"\n#endif', "b"),
        (either("X", "#define X 1", '#pragma push_macro("X")', "#undef X", '#pragma pop_macro("X")'), "ab"),
        ('#if (\n#include "a.h"\n#endif\n#endif\n#include\n#include <\n#define\n#if 1 / 0', "a"),
    ],
)
def test_a_shard_has_the_headers_of_the_branches_that_it_may_take(tmp_path, source, read):
    write_files(tmp_path, {"k.cu": source, **EMPTY})
    assert list(settings(tmp_path, defines={"WIDTH": 8}).files) == [f"{name}.h" for name in read]


def test_each_variant_and_target_has_its_own_headers(tmp_path):
    write_files(tmp_path, {"k.cu": either("__CUDA_ARCH__ >= 900") + "\n#include PICKED", **EMPTY})
    keys = {"defines": {"PICKED": ['"a.h"', '"c.h"'], "OTHER": [1, 2]}}
    kernels = kernels_by_keywords(Cuda, tmp_path / "k.cu", ["sm_80", "sm_90a"], keys)
    read = [["".join(name[0] for name in each.language.files) for each in kernel.shards.values()] for kernel in kernels]
    assert read == [["ab", "a"], ["ab", "a"], ["bc", "ac"], ["bc", "ac"]]


def test_a_new_header_shadows_one_that_is_later_in_the_search(tmp_path):
    write_files(tmp_path, {"src/k.cu": '#include "x.h"\n#include <y.h>', "one/z.h": "", "two/x.h": "", "two/y.h": ""})
    for added, read in [
        ({}, ["two/x.h", "two/y.h"]),
        ({"one/x.h": "", "src/y.h": ""}, ["one/x.h", "two/y.h"]),
        ({"src/x.h": "", "one/y.h": "#include_next <y.h>"}, ["one/y.h", "src/x.h", "two/y.h"]),
    ]:
        write_files(tmp_path, added)
        assert list(settings(tmp_path, source="src/k.cu", include_dirs=["one", "two", "."]).files) == read


def test_checkouts_and_libraries_in_other_folders_give_the_same_settings(tmp_path):
    found = []
    for project, library in (("a", "lib"), ("deep/er/b", "opt/other")):
        write_files(tmp_path, {f"{project}/k.cu": "#include <x/x.h>", f"{library}/x/x.h": '#include "../y.h"'})
        write_files(tmp_path, {f"{library}/y.h": ""})
        found.append(settings(tmp_path / project, include_dirs=[tmp_path / library]))
    assert found[0] == found[1] and list(found[0].files) == ["@1/x/x.h", "@1/y.h"]


@pytest.mark.parametrize("guard", ["#pragma once\n{}", "#ifndef __G{n}__\n#define __G{n}__\n{}\n#endif"])
def test_headers_that_all_include_each_other_are_each_walked_once(tmp_path, guard):
    includes = "".join(f'#ifdef _X{n}\n#include "{n}.h"\n#endif\n#include "{n}.h"\n' for n in range(6))
    write_files(tmp_path, {f"{n}.h": guard.format(includes, n=n) for n in range(6)})
    write_files(tmp_path, {"k.cu": includes + '#include "a.h"', **EMPTY})
    assert len(settings(tmp_path).files) == 7


@pytest.mark.parametrize("seed", [0, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in range(1, 6))])
def test_random_sources_read_the_headers_that_the_c_preprocessor_reads(tmp_path, seed):
    pick = random.Random(seed).choice

    def expression(depth=2):
        if not depth:
            return pick(["A", "B", "C", "0", "2", "-3", "defined(A)", "!defined B", "F(A)", "F(F(1))"])
        operator = pick(["+", "-", "*", "&&", "||", "==", "<", ">=", "&", "|", "^", "? 1 :"])
        return pick(["({} {} {})", "{} {} {}"]).format(expression(depth - 1), operator, expression(depth - 1))

    def lines(first, depth=2):
        def one():
            kind, name = pick(range(4 + depth)), pick("ABC")
            if kind > 3:
                bodies = [lines(first, depth - 1) for _ in range(3)]
                return "#if {}\n{}\n#elif {}\n{}\n#else\n{}\n#endif".format(
                    expression(), bodies[0], expression(), *bodies[1:]
                )
            if kind > 1 and first < 12:
                return f'#include "{pick(range(first, 12))}.h"'
            return f"#undef {name}\n" + pick(["", f"#define {name} {pick(['0', '1', '1 + 2', '(-4)'])}"])

        return "\n".join(one() for _ in range(2))

    for _ in range(30):
        files = {f"{n}.h": f"// {n}\n" + pick(["#pragma once\n", ""]) + lines(n + 1) for n in range(12)}
        write_files(tmp_path, {**files, "k.cu": "#define F(x) x * 2 - 1\n" + "\n".join(lines(0) for _ in range(2))})
        listed = subprocess.run(
            [need_program("cpp"), "-MM", "-DB=1", "k.cu", "-xc"], cwd=tmp_path, capture_output=True, text=True
        )
        assert listed.returncode == 0, listed.stderr
        assert set(settings(tmp_path, defines={"B": 1}).files) == set(re.findall(r"\d+\.h", listed.stdout))


def test_every_macro_of_the_toolchains_is_known_to_be_one():
    folders = [
        file_in_package(f"nvidia-cuda-{each}-cu12", f"nvidia/cuda_{each}")
        for each in ("runtime", "cccl", "nvcc", "nvrtc")
    ]
    files = [file for folder in folders for file in (folder / "include").rglob("*") if file.is_file()]
    texts = [
        *map(Path.read_bytes, [*files, *folders[-1].glob("lib/*builtins.so*")]),
        *map(str.encode, STANDARD_HEADERS.values()),
    ]
    # Comments hold examples of the user's own macros.
    texts = [re.sub(rb"//[^\n]*|/\*.*?\*/", b"", text, flags=re.DOTALL) for text in texts]
    names = {name.decode() for text in texts for name in re.findall(rb"#[ \t]*define[ \t]+(\w+)", text)}
    assert len(names) > 1000 and [name for name in sorted(names) if not TOOLCHAIN_MACRO.fullmatch(name)] == []
