import ast
import re

import pytest

from tests.support import ROOT
from workers.compiler.chains import codegen_of
from workers.spec.backends import BACKENDS
from workers.spec.links import Link
from workers.spec.options import UNKEYED, Options
from workers.spec.targets import TARGETS

MAY_KNOW_VENDORS = (
    "workers/spec/backends/",
    "workers/spec/targets.py",
    "workers/compiler/backends/nvidia/",
    "workers/compiler/backends/amd/",
    # Emulation models what each GPU does.
    "workers/compiler/backends/emulation/",
    "workers/linking/containers.py",
    # Each of these drives a vendor's own compiler.
    "workers/languages/",
    # This gives each target the name that Triton has for it.
    "workers/spec/languages/triton.py",
    # The runtime ships on its own, and has its own table from the kind of an artifact to its driver.
    "farm/runtime/",
    "farm/measuring/stopwatch.py",
    # These two ask about PyTorch's devices.
    "farm/torch_backend.py",
    "farm/frontends/pytorch/dynamo_calls.py",
)
KIND_OF_TARGET = re.compile(r"(?:target|TARGETS\[.*?\]|find_target\(.*?\))\.kind\b")
NAMES = {"cubin", "hsaco", "ptx", "sim", "cpu", "NVIDIA", "AMD", "sm", "sm_", "compute_", "gfx", *TARGETS}


def questions(tree):
    """Yield each comparison, `match` case and prefix test."""
    for node in ast.walk(tree):
        is_prefix_test = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("startswith", "removeprefix")
        if is_prefix_test or isinstance(node, ast.Compare | ast.MatchValue):
            yield node


def test_only_the_backends_and_the_table_ask_which_vendor_a_target_is():
    found = []
    suspect = re.compile("|".join(f'"{re.escape(name)}"' for name in NAMES))
    for path in (path for layer in ("api", "farm", "workers") for path in (ROOT / layer).rglob("*.py")):
        name, text = path.relative_to(ROOT).as_posix(), path.read_text()
        if name.startswith(MAY_KNOW_VENDORS):
            continue
        if "workers.spec" in text:
            found += [f"{name}: {use}" for use in KIND_OF_TARGET.findall(text)]
        for node in questions(ast.parse(text)) if suspect.search(text) else ():
            constants = [each.value for each in ast.walk(node) if isinstance(each, ast.Constant)]
            if NAMES.intersection(each.decode() if isinstance(each, bytes) else each for each in constants):
                found.append(f"{name}: {ast.unparse(node)}")
    assert found == []


def test_each_option_is_read_by_some_backend():
    assert set().union(*(each.options for each in BACKENDS.values())) == Options.model_fields.keys() - {
        *UNKEYED,
        "language",
    }
    assert all(("emulate" in each.backend.options) == bool(codegen_of(each).emulation) for each in TARGETS.values())


@pytest.mark.parametrize(
    ("option", "reads", "ignores"),
    [({"vectorize": False}, "x86-64", "gfx942"), ({"tile_sizes": [64]}, "gfx942", "x86-64")],
)
def test_a_link_holds_only_the_options_that_each_member_reads(option, reads, ignores):
    def link(target, **options):
        return Link(identifier="k", members={target: Options(**options)})

    assert link(ignores, **option) == link(ignores)
    assert link(reads, **option).keyed() != link(reads).keyed()
    # The recipe of a JIT kernel may be compiled for any device.
    assert link(ignores, jit=True, **option).keyed() != link(ignores, jit=True).keyed()
