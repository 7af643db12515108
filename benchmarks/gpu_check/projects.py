"""Describes a program of the GPU check, and writes such programs as a project: sources, manifests and `check.toml`."""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tests.support import write_project
from tests.workers.compiler.xla import jax

Sizes = Mapping[str, Any]


@dataclass(frozen=True)
class Argument:
    shape: Sequence[Any]
    dtype: str
    # Values around 0 make each term of a sum count, so that a wrong or missing one shows.
    range: tuple[float, float] = (-1, 1)
    is_donated: bool = False


@dataclass(frozen=True)
class Goal:
    share: float
    of: str


@dataclass(frozen=True)
class Program:
    function: Callable[..., Any]
    # This takes the sizes as keywords.
    arguments: Callable[..., Sequence[Argument]]
    sizes: Sizes
    tolerance: float | None = None
    # Each case gives values to the other sizes, which are dynamic.
    cases: Sequence[Sizes] = ()
    # The expected values of a timed program come from a version with these smaller sizes. Along such a size, the
    # results must be independent of each other.
    smaller: Sizes = field(default_factory=dict)
    flops: float | None = None
    goal: Goal | None = None

    def source(self, **changed_sizes: int) -> str:
        names = list(self.cases[0]) if self.cases else []
        dynamic = dict(zip(names, jax.export.symbolic_shape(", ".join(names)) if names else (), strict=True))
        arguments = self.arguments(**{**self.sizes, **dynamic, **changed_sizes})
        donated = [number for number, each in enumerate(arguments) if each.is_donated]
        with jax.enable_x64(any(each.dtype == "float64" for each in arguments)):
            specs = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in arguments]
            function = jax.jit(self.function, donate_argnums=donated, keep_unused=True)
            # TPU's lowerings are plain StableHLO, which every target takes.
            return str(jax.export.export(function, platforms=["tpu"])(*specs).mlir_module())

    def settings(self) -> dict[str, Any]:
        """Return its table in `check.toml`."""
        cases = [self.arguments(**self.sizes, **case) for case in self.cases or [{}]]
        table = {
            "ranges": [each.range for each in cases[0]],
            "shapes": self.cases and [[each.shape for each in case] for case in cases],
            "tolerance": self.tolerance,
            "flops": self.flops,
            "goal": self.goal and self.goal.share,
            "goal_of": self.goal and self.goal.of,
        }
        return {key: value for key, value in table.items() if value}


def write(folder: Path, programs: Mapping[str, Program], targets: Sequence[str], *, is_timed: bool = False) -> Path:
    for stale in (*folder.glob("*.mlir"), *folder.glob("smaller/*.mlir"), *folder.glob("smaller.toml")):
        stale.unlink()
    write_project(folder, {name: program.source() for name, program in programs.items()}, targets)
    # JSON's numbers, strings and arrays are TOML's too.
    tables = (
        f"[{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in program.settings().items())
        for name, program in programs.items()
    )
    (folder / "check.toml").write_text("\n".join(tables))
    if smaller := {name: program.source(**program.smaller) for name, program in programs.items() if program.smaller}:
        (folder / "smaller").mkdir(exist_ok=True)
        for name, source in smaller.items():
            (folder / "smaller" / f"{name}.mlir").write_text(source)
        (folder / "smaller.toml").write_text('[[kernel]]\nsource = "smaller/*.mlir"\n')
    if is_timed:
        shutil.copy(Path(__file__).with_name("peers.py"), folder)
    return folder
