"""Describes models' kernels in plain text: one line for a build, and a short list for `farm explain`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from api.cli.output import counted
from farm.spec.reports import printable
from farm.spec.status import ExplainedResult, KernelResult, ShardResult

_MAX_MODELS, _MAX_KERNELS = 10, 10
_MAX_OPS_WIDTH, _MAX_LINES_WIDTH = 48, 32
_STATES = {"hit": "cached", "compiled": "compiled", "miss": "to compile"}


def built_models(results: Sequence[ShardResult]) -> list[str]:
    """Return a line for each model of a build, such as `mlp: 80 kernels for 2 targets: 78 cached, 2 compiled.`"""
    models: dict[str, list[ShardResult]] = {}
    for result in results:
        if result.kernels:
            models.setdefault(result.kernel, []).append(result)
    lines = []
    for name, shards in sorted(models.items(), key=lambda model: all(each.state == "hit" for each in model[1])):
        states = [kernel.state for shard in shards for kernel in shard.kernels]
        targets = f" for {len(shards)} targets" * (len(shards) > 1)
        counts = f"{states.count('hit'):,} cached, {states.count('compiled'):,} compiled"
        lines.append(printable(f"{name}: {counted(len(states), 'kernel')}{targets}: {counts}."))
    return _cut(lines)


@dataclass
class _Alike:
    """Those targets of a model whose kernels have the same names and states."""

    first: ExplainedResult
    targets: list[str] = field(default_factory=list)
    # This sums each kernel's time over the targets.
    seconds: dict[str, float] = field(default_factory=dict)


def explained_models(results: Sequence[ExplainedResult]) -> list[str]:
    """Return a paragraph for each model, with the misses first."""
    groups: dict[object, _Alike] = {}
    for result in sorted((each for each in results if each.kernels), key=lambda each: each.state == "hit"):
        states = tuple((kernel.name, kernel.state) for kernel in result.kernels)
        group = groups.setdefault((result.kernel, result.state, states), _Alike(result))
        group.targets.append(result.target or "")
        for kernel in result.kernels:
            if kernel.seconds is not None:
                group.seconds[kernel.name] = group.seconds.get(kernel.name, 0) + kernel.seconds
    return _cut([printable(_paragraph(group)) for group in groups.values()])


def _paragraph(group: _Alike) -> str:
    result, kernels = group.first, group.first.kernels
    changed = [kernel for kernel in kernels if kernel.state != "hit"]
    total, cached = counted(len(kernels), "kernel"), f"{len(kernels) - len(changed):,} cached"
    if result.state == "hit":
        seconds = f" in {sum(group.seconds.get(each.name, 0) for each in changed):.2f} s" * bool(changed)
        counts = f"was built from {total}: {cached}, {len(changed):,} compiled{seconds}"
    else:
        counts = f"has {total}: {cached}, {len(changed):,} to compile"
    # A miss lists only what would be compiled. A hit lists what was compiled and then the rest, the slowest first.
    listed = kernels if result.state == "hit" else changed
    ordered = sorted(listed, key=lambda each: (each.state == "hit", -group.seconds.get(each.name, 0)))
    rows = list(_aligned([_cells(each, group) for each in ordered[:_MAX_KERNELS]]))
    if len(ordered) > len(rows):
        rows.append(_more(len(ordered) - len(rows), "kernel"))
    return f"{result.kernel} for {', '.join(group.targets)} {counts}\n" + "".join(f"  {row}\n" for row in rows)


def _cells(kernel: KernelResult, group: _Alike) -> list[str]:
    seconds = f"{group.seconds[kernel.name]:.2f} s" if kernel.name in group.seconds else ""
    # An op's dialect takes more room than its name, and is the same for nearly all of a model's ops.
    ops = _listed([op.partition(".")[2] or op for op in kernel.ops], _MAX_OPS_WIDTH)
    lines = "line " * bool(kernel.lines and kernel.lines[0][:1].isdigit()) + _listed(kernel.lines, _MAX_LINES_WIDTH)
    return [_STATES[kernel.state], seconds, kernel.name, lines, ops]


def _listed(items: Sequence[str], width: int) -> str:
    """Join as many whole items as fit the width, and at least the end of the first."""
    shown = [item if len(item) <= width else f"…{item[-width:]}" for item in items]
    while len(shown) > 1 and len(", ".join(shown)) > width:
        shown.pop()
    return ", ".join(shown + ["…"] * (len(shown) < len(items)))


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width).rstrip()


def _cut(models: list[str]) -> list[str]:
    return [*models[:_MAX_MODELS], _more(len(models) - _MAX_MODELS, "model")] if len(models) > _MAX_MODELS else models


def _more(count: int, noun: str) -> str:
    return f"and {counted(count, f'more {noun}')}: --json lists them all"
