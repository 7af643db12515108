import codecs
from collections import Counter

import pytest

import farm
from farm.project.manifest import read_manifest
from tests.support import ADD, ROOT

FULL = """\
targets = ["sm_80", "gfx942"]

[options]
tile_sizes = [256]
when.f32.enable_ftz = true

[[kernel]]
source = "kernels/*.mlir"
unroll_factors = [4]
when.gfx942.tile_sizes = [512]

[[kernel]]
op = "Less"
types = [
  "f16",
  "f32",
]
targets = ["sm_90"]
"""
TEMPLATE = (
    b"""func.func @Op_platform_elem_type_output_type(%x: tensor<*xelem_type>) -> tensor<*xoutput_type> // scalar_type"""
)


@pytest.fixture
def read(tmp_path):
    (tmp_path / "kernels").mkdir()
    for name in ("a.mlir", "b.v2.mlir"):
        (tmp_path / "kernels" / name).write_text(ADD)
    (tmp_path / "op.mlir.tmpl").write_bytes(TEMPLATE)

    def read(text, *targets):
        (tmp_path / "farm.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return {kernel.name: kernel for kernel in read_manifest(tmp_path / "farm.toml", targets)}

    return read


def essence(kernels):
    return {name: (kernel.source, kernel.shards) for name, kernel in kernels.items()}


def test_options_layer_from_the_manifest_to_the_kernel_to_the_target(read):
    kernels = read(FULL)
    assert list(kernels) == ["a", "b.v2", "less_f16_i1", "less_f32_i1"]
    assert {target: (each.tile_sizes, each.unroll_factors) for target, each in kernels["a"].shards.items()} == {
        "sm_80": ((256,), (4,)),
        "gfx942": ((512,), (4,)),
    }
    assert [kernels[name].shards["sm_90"].enable_ftz for name in ("less_f16_i1", "less_f32_i1")] == [False, True]


def test_targets_from_the_command_line_replace_all_others(read):
    assert {tuple(kernel.shards) for kernel in read(FULL, "SM_75, sm_75", "sim").values()} == {("sm_75", "sim")}


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: f"# it's {'1' * 200}\nproject = '''{'a.' * 20}b'''\n{text}",
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("sm_80", "SM_80").replace("when.gfx", "when.GFX").replace('"f16"', '"F16"'),
        lambda text: text.replace('["sm_80", "gfx942"]', '"sm_80, gfx942"'),
        lambda text: text.replace("[256]", "256").replace("[4]", '"4"').replace('"Less"', '"tf.Less"'),
        lambda text: text.replace('"kernels/*.mlir"', r"'kernels\*.mlir'"),
    ],
)
def test_a_manifest_as_people_save_or_type_it_reads_like_a_clean_one(read, respell):
    assert essence(read(respell(FULL))) == essence(read(FULL))


def test_a_template_is_filled_in_tensorflows_order(read):
    kernels = read('[[kernel]]\nsource = "op.mlir.tmpl"\ntypes = ["c64"]\noutput_types = ["f32"]', "sim")
    want = b"func.func @Op_GPU_DT_COMPLEX64_DT_FLOAT(%x: tensor<*xcomplex<f32>>) -> tensor<*xf32> // f32"
    assert kernels["op_c64_f32"].source == want
    assert kernels["op_c64_f32"].origin.locate(1, want.index(b"->") + 1) == (1, TEMPLATE.index(b"->") + 1)


@pytest.mark.parametrize(
    ("old", "new", "place", "says"),
    [
        ('targets = ["sm_80"', 'target = ["sm_80"', "1:1", "Did you mean 'targets'?"),
        ('"gfx942"]', '"gfx492"]', "1:1", "unknown target 'gfx492'. Did you mean"),
        ("tile_sizes = [256]", "tile_size = [256]", "4:1", "Did you mean 'tile_sizes'?"),
        ("[256]", "[4096]", "4:1", "option `tile_sizes`: 4096 is not a whole number from 1 to 1024"),
        ("[256]", "[256", "5:1", "Correct the TOML"),
        ("tile_sizes = ", "tile_sizes\xa0= ", "4:11", "holds a no-break space"),
        ("unroll_factors", "  unroll_factor", "9:3", "Did you mean 'unroll_factors'?"),
        ("when.gfx942.tile_sizes", "when.gfx942.tilesizes", "10:13", "Did you mean 'tile_sizes'?"),
        ("when.gfx942", "when.gxf942", "10:6", "Did you mean 'gfx942'?"),
        ("unroll_factors = [4]", "device.core = 4", "9:8", "Did you mean 'cores'?"),
        ("*.mlir", "*.mlr", "8:1", "no file matches"),
        ('"kernels/*.mlir"', "3", "8:1", "`source` must be text"),
        ('"kernels/*.mlir"', '"op.mlir.tmpl"', "7:1", "needs its types"),
        ('"Less"', '"Les"', "13:1", "Did you mean 'Less'?"),
        ('"f32",', '"f23",', "14:1", "unknown type 'f23'"),
        ('op = "Less"', 'op = "Less"\nsource = "x"', "12:1", "either `source` or `op`"),
        ('op = "Less"', 'op = "Less"\noutput_types = ["i1", "i1", "i1"]', "14:1", "3 output types for 2 types"),
        ("unroll_factors = [4]", 'name = "one"', "9:1", "two kernels are named 'one'"),
        ("unroll_factors = [4]", 'name = "../../up"', "9:1", "cannot name a kernel"),
        pytest.param("tile_sizes", "a . 'b'." * 2000 + "c", "4:1", "more than 16 parts", id="dotted key"),
        pytest.param("256", "1" * 5000, "4:15", "longer than 100", id="decimal"),
        pytest.param("256", "0x" + "f" * 5000, "4:15", "longer than 100", id="hexadecimal"),
        pytest.param('"f32",', '"f23", # ]\n' * 5000, "14:1", "unknown type", id="long list"),
        pytest.param("kernels/*", "*/" * 2000, "8:1", "100 folders", id="deep glob"),
        ("kernels/*", "*/../*/../*", "8:1", "no `..` between wildcards"),
        ('targets = ["sm_80", "gfx942"]', "", "7:1", "has no targets"),
    ],
)
def test_a_mistake_is_named_at_its_place(read, tmp_path, old, new, place, says):
    with pytest.raises(farm.UsageError) as caught:
        read(FULL.replace(old, new, 1))
    assert str(caught.value).startswith(f"{tmp_path}/farm.toml:{place}: error [manifest]: ")
    assert says in str(caught.value)


@pytest.mark.parametrize(
    ("text", "says"), [("", "no kernel"), ("[kernel]\nop = 'Abs'", "double brackets"), (FULL.encode("utf-16"), "UTF-8")]
)
def test_a_file_that_is_no_manifest_says_why(read, text, says):
    with pytest.raises(farm.UsageError, match=says):
        read(text)


def test_the_limits_are_enforced_before_any_source_is_read(read, tmp_path):
    with (tmp_path / "kernels/a.mlir").open("wb") as huge:
        huge.truncate(64 * 2**20 + 1)
    with pytest.raises(farm.UsageError, match="limit of 64 MiB"):
        read(FULL)
    with pytest.raises(farm.UsageError, match="limit is 100,000"):
        read(FULL + '[[kernel]]\nop = "Abs"\ntypes = "' + "f32 " * 50_001 + '"')


def test_the_tensorflow_example_is_the_whole_library():
    kernels = read_manifest(ROOT / "examples/tensorflow")
    ops = Counter(kernel.name.rsplit("_", 2)[0] for kernel in kernels)
    assert (len(kernels), len(ops), ops["cast"], sum(len(kernel.shards) for kernel in kernels)) == (602, 86, 168, 2408)
