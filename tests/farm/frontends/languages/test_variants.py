"""How a manifest's lists become kernels. Nothing here compiles."""

import pytest

from farm.errors import UsageError
from farm.project.manifest import read_manifest
from tests.support import ADD
from tests.support.cuda import SCALE, write_files


@pytest.fixture
def read(tmp_path):
    def read(*lines, source="scale.cu", targets='["sm_80", "sm_90"]'):
        manifest = "\n".join([f"targets = {targets}", "[[kernel]]", f'source = "{source}"', *lines])
        write_files(tmp_path, {"scale.cu": SCALE, "add.mlir": ADD, "farm.toml": manifest})
        return {kernel.name: kernel for kernel in read_manifest(tmp_path)}

    return read


def test_lists_multiply_and_name_their_variants_in_the_order_written(read):
    kernels = read(
        'instantiations = "scale<{T}, {N}>"',
        'template_arguments = { T = ["float", "unsigned int"], N = 4 }',
        "defines = { FAST = [true, false, true], WIDTH = 8 }",
    )
    assert list(kernels) == [
        f"scale-T={t}-FAST={fast}" for fast in ("false", "true") for t in ("float", "unsigned_int")
    ]
    language = kernels["scale-T=unsigned_int-FAST=false"].shards["sm_90"].language
    assert (language.instantiations, language.defines) == (("scale<unsigned int, 4>",), {"FAST": "0", "WIDTH": "8"})


def test_an_inner_list_of_instantiations_is_one_image(read):
    kernels = read('name = "k"', 'instantiations = ["scale<int, 1>", ["scale<int, 2>", "scale<int, 3>"]]')
    assert {name: len(each.shards["sm_80"].language.instantiations) for name, each in kernels.items()} == {
        "k-scale_int_1": 1,
        "k-scale_int_2_scale_int_3": 2,
    }


def test_items_that_read_alike_get_names_that_differ_even_as_identifiers(read):
    names = list(read('defines.T = ["int", "int*", "INT", "long"]', f'defines.LONG = ["{"x" * 300}"]'))
    assert len({name.lower() for name in names}) == 4
    assert max(map(len, names)) < 200


def test_a_when_table_changes_the_keys_and_the_variants_of_its_target(read):
    kernels = read("defines = { A = [1, 2], B = 0 }", "when.sm_90 = { defines.A = [2, 3], flags = '-lineinfo' }")
    assert {name: list(each.shards) for name, each in kernels.items()} == {
        "scale-A=1": ["sm_80"],
        "scale-A=2": ["sm_80", "sm_90"],
        "scale-A=3": ["sm_90"],
    }
    settings = kernels["scale-A=2"].shards["sm_90"].language
    assert (settings.defines, settings.flags) == ({"A": "2", "B": "0"}, ("--generate-line-info",))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"defines = {{ {', '.join(f'A{n} = [1, 2, 3]' for n in range(60))} }}", r"4:\d+: .*limit is 10,000"),
        ("defines.A = []", r"4:\d+: .*`defines.A` is an empty list"),
        ("defines = 3", "must be a table"),
        ('defines."A B" = 1', "cannot name a macro"),
        ('defines.A = "1\\n#include <x>"', "one line"),
        ("defines.A = [[1]]", "defines.A"),
        ("define.A = 1", "unknown key 'define'. Did you mean 'defines'"),
        ('types = ["f32"]', "unknown key 'types'"),
        ('instantiations = ["scale<{T}>"]', r"\{T\} is not a template argument"),
        ("template_arguments.T = [1]", "no instantiation uses"),
        ('include_dirs = ["absent"]', r"4:\d+: .*not a folder"),
        ('language = "cude"', "Did you mean 'cuda'"),
        ('when.sm_80.language = "cuda"', "one `language`"),
        ('targets = ["gfx942"]', r"4:\d+: .*CUDA C\+\+ builds only for NVIDIA GPUs, and gfx942"),
        ('targets = ["x86-64"]', "only for NVIDIA GPUs"),
        ('targets = ["sim"]', "only for NVIDIA GPUs"),
        *(
            (f'flags = ["{flag}"]', "not among the flags|not taken as a flag|does not have the form")
            for flag in (
                *("--pre-include=x.h", "-include x.h", "-I/usr", "--include-path=.", "-DX", "--time=out", "--pch"),
                *(
                    "--use-pch=x",
                    "-Xptxas --options-file=x",
                    "--ptxas-options=-O3 -o x",
                    "-arch=sm_90",
                    "-rdc=true",
                    "",
                ),
            )
        ),
    ],
)
def test_a_mistake_in_the_keys_is_refused_with_its_line(read, line, message):
    with pytest.raises(UsageError, match=message):
        read(line)


def test_the_shards_of_all_tables_are_counted_before_any_is_made(read):
    lists = f"defines = {{ A = {list(range(100))}, B = {list(range(100))} }}"
    with pytest.raises(UsageError, match="limit is 100,000"):
        read(lists, *["[[kernel]]", 'source = "scale.cu"', lists] * 5)


def test_the_keys_of_a_language_are_unknown_to_other_sources(read):
    with pytest.raises(UsageError, match="unknown key 'defines'"):
        read("defines.A = 1", source="add.mlir")
    with pytest.raises(UsageError, match="several languages"):
        read(source="[sa]*.*")
    assert list(read("defines.A = [1]", source="sc*")) == ["scale-A=1"]
