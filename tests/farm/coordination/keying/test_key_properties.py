"""What changes a key, and what does not, through a manifest on disk and the real parser."""

import contextlib
import json
import re
import tempfile
from pathlib import Path

import hypothesis
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from farm.build.embedded_farm import EmbeddedFarm
from farm.coordination.keying import parts
from farm.project.manifest import read_manifest
from farm.spec.locations import Locations
from tests.support import function
from workers.pools.local import LocalPool
from workers.spec import toolchain
from workers.spec.cpu_options import CpuOptions
from workers.spec.messages import Limits
from workers.spec.options import UNKEYED, DeviceOverrides, Options
from workers.spec.targets import TARGETS

SWITCHES = ("vectorize", "fuse_fill", "codegen_transpose", "approximate_math", "multithread", "pack_weights")
GPU_ONLY = {
    "tile_sizes",
    "unroll_factors",
    "index_64bit",
    "plain_launches",
    "jit_i64_indexed_for_large_tensors",
    "device",
}
# Each option has values here that must give different keys. None leaves it unset.
VALUES = {
    "entry": [None, "main"],
    "tile_sizes": [None, [64], [64, 2], ["64B"]],
    "unroll_factors": [None, [2], ["2B"]],
    "max_supported_rank": [5, 4],
    "enable_ftz": [False, True],
    "index_64bit": [False, True],
    "plain_launches": [False, True],
    "argument_shapes": [None, "0=[4]"],
    "argument_values": [None, "0=4"],
    "jit": [False, True],
    "jit_i64_indexed_for_large_tensors": [False, True],
    "specialize": [None, "shapes"],
    "max_variants": [None, 2],
    "tuning.farm_map_0.grain": [None, 1, True],
    "for_tuning": [False, True],
    "embed_memref_prints": [False, True],
    "emulate": [False, True],
    **{name: [True, False] for name in SWITCHES},
    "vector_size": [None, 4],
    "peel": [None, True, False],
    "reduction_1d_tile_size": [None, 8],
    "reduction_2d_tile_sizes": [None, [4, 4]],
    "host_triple": ["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"],
    **{f"device.{name}": [None, 32, 64] for name in DeviceOverrides.model_fields},
}
options = st.fixed_dictionaries({name: st.sampled_from(values) for name, values in VALUES.items()})
targets = st.sampled_from(sorted(TARGETS))
steps = st.tuples(st.sampled_from(["add", "subtract", "multiply", "maximum"]), st.integers(0, 3), st.booleans())
programs = st.tuples(st.sampled_from(["4xf32", "5xf32", "4xf16"]), st.lists(steps, min_size=1, max_size=4))
words = st.text("abc XYZ012é→{}%@/", max_size=12)


def source_of(program):
    shape, chain = program
    type_, lines, last = f"tensor<{shape}>", [], "%x0"
    for number, (op, constant, is_swapped) in enumerate(chain):
        operands = ", ".join([last, f"%c{number}"][:: -1 if is_swapped else 1])
        last = "%y0" if number == len(chain) - 1 else f"%v{number}"
        lines.append(f"%c{number} = stablehlo.constant dense<{constant}.0> : {type_}")
        lines.append(f"{last} = stablehlo.{op} {operands} : {type_}")
    return function([type_], [type_], *lines)


@st.composite
def disguises(draw, source):
    names = sorted(set(re.findall(r"%\w+", source)))
    fresh = st.from_regex(r"%([a-z_][a-z0-9_]{0,5}|[1-9][0-9]{0,2})", fullmatch=True)
    renamed = dict(
        zip(names, draw(st.lists(fresh, min_size=len(names), max_size=len(names), unique=True)), strict=True)
    )
    lines = []
    for line in re.sub(r"%\w+", lambda name: renamed[name[0]], source).splitlines():
        line = re.sub(" +", lambda _: draw(st.sampled_from([" ", "   ", "\t", "\n"])), line)
        if not line.endswith("{") and draw(st.booleans()):
            line += f' loc("{draw(words)}":{draw(st.integers(1, 99))}:1)'
        lines.append(line + draw(st.sampled_from(["", "\n", f" // {draw(words)}"])))
    text = "\n".join(lines)
    text = draw(st.sampled_from([text, f"module {{\n{text}\n}}", f"module @jit_{len(text)} {{\n{text}\n}}"]))
    return draw(st.sampled_from(["", "\ufeff"])) + text.replace("\n", draw(st.sampled_from(["\n", "\r\n"])))


@pytest.fixture(scope="module")
def key(tmp_path_factory):
    home = tmp_path_factory.mktemp("keys")
    with (
        contextlib.closing(LocalPool(1, Limits())) as parser,
        contextlib.closing(EmbeddedFarm(Locations(str(home), home / "index.sqlite"), parser)) as farm,
    ):

        def look_up(source, target, settings, name="kernel"):
            folder = Path(tempfile.mkdtemp(dir=home))
            (folder / f"{name}.mlir").write_bytes(source.encode())
            lines = [f"{option} = {json.dumps(value)}" for option, value in settings.items() if value is not None]
            (folder / "farm.toml").write_text("\n".join(["[[kernel]]", 'source = "*.mlir"', *lines]))
            (result,) = farm.look_up(read_manifest(folder, [target])).results
            assert result.key, result.error
            return result.key

        yield look_up


def test_these_tests_know_every_option():
    assert {name.partition(".")[0] for name in VALUES} == Options.model_fields.keys() - {*UNKEYED, "language"}


@given(st.data(), programs, targets, options)
def test_comments_white_space_names_locations_and_the_folder_change_no_key(key, data, program, target, settings):
    disguised = data.draw(disguises(source := source_of(program)))
    printing = dict.fromkeys(UNKEYED, True)
    assert key(disguised, target, settings | printing, "another name") == key(source, target, settings)


@given(st.data(), programs, targets, options)
def test_any_edit_to_the_program_changes_the_key(key, data, program, target, settings):
    shape, chain = program
    at = data.draw(st.integers(0, len(chain) - 1))
    edited = data.draw(
        st.tuples(st.sampled_from([shape, "6xf32"]), steps.map(lambda it: [*chain[:at], it, *chain[at + 1 :]]))
    )
    assume(edited != program)
    assert key(source_of(edited), target, settings) != key(source_of(program), target, settings)


# Each example already tries every value of every option.
@hypothesis.settings(max_examples=8)
@given(programs, targets, options)
def test_an_option_changes_the_key_exactly_where_it_is_read(key, program, target, settings):
    kind = TARGETS[target].kind
    # A CPU target is its own host, and only a real GPU's code is emulated.
    ignored = {"cpu": {"host_triple", "emulate"}, "sim": {"emulate"}}.get(kind, set())
    # A JIT kernel records the other backends' options too.
    if not settings["jit"] and not settings["specialize"]:
        ignored |= GPU_ONLY if kind == "cpu" else CpuOptions.model_fields.keys()
    for name, values in VALUES.items():
        expected = 1 if name.partition(".")[0] in ignored else len(values)
        assert len({key(source_of(program), target, settings | {name: value}) for value in values}) == expected, name


def test_each_target_changes_the_key(key):
    source = source_of(("4xf32", [("add", 1, False)]))
    assert len({key(source, target, {}) for target in TARGETS}) == len(TARGETS)


@hypothesis.settings(max_examples=12)
@given(programs, targets, st.from_regex(r"9[0-9]\.[0-9]", fullmatch=True))
def test_each_tool_that_a_target_uses_changes_its_key(key, program, target, version):
    tools, source = toolchain.toolchain_of(TARGETS[target], emulated=False), source_of(program)
    keys = [key(source, target, {})]
    for tool in tools:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(toolchain, "toolchain_of", lambda target, tool=tool, **_: tools | {tool: version})
            toolchain.toolchain_digest.cache_clear()
            parts._settings_parts.cache_clear()
            keys.append(key(source, target, {}))
        toolchain.toolchain_digest.cache_clear()
        parts._settings_parts.cache_clear()
    assert len(set(keys)) == len(tools) + 1
