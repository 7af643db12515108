"""Turns counts over time into the SVG paths of a bar chart, which the macro `bars` draws.

Each bar is one unit wide, and the chart is 100 units high.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Literal, NamedTuple

from fastapi import Query

from farm.serving.activity import History


class Period(NamedTuple):
    """A span of time that a chart can show, as `length` bars of `interval` seconds each."""

    label: str
    interval: int
    length: int


PERIODS = {
    "15m": Period("15 minutes", 20, 45),
    "1h": Period("1 hour", 60, 60),
    "24h": Period("24 hours", 1800, 48),
    "7d": Period("7 days", 3 * 3600, 56),
    "30d": Period("30 days", 12 * 3600, 60),
}
PeriodName = Annotated[Literal["15m", "1h", "24h", "7d", "30d"], Query()]
# No bar is lower than this, so that one failure among thousands still shows.
_LEAST_HEIGHT = 1.5


class Bar(NamedTuple):
    position: int
    start: str
    figures: str


@dataclass(frozen=True)
class Chart:
    length: int
    top_label: str
    # There is one SVG path for each series.
    paths: dict[str, str]
    # These have the text for each bar that is not empty.
    bars: list[Bar]


def bar_chart(
    history: History,
    stacked: Mapping[str, Sequence[float]],
    format_top: Callable[[float], str],
    describe: Callable[[int], str],
    top: float | None = None,
) -> Chart:
    """Stack the series into one chart, whose scale ends at `top` or else at a round number above the highest bar.

    `format_top` formats that end of the scale, and `describe` gives the text for the bar at a position.
    """
    totals = [sum(values) for values in zip(*stacked.values(), strict=True)]
    top = top or _round_above(max(totals))
    # These are the tops of the stacks so far. SVG's y grows downwards, so an empty stack's is at 100.
    levels, paths = [100.0] * history.length, {}
    for series, values in stacked.items():
        bars = []
        for position, value in enumerate(values):
            if value:
                height = max(100 * value / top, _LEAST_HEIGHT)
                levels[position] = max(levels[position] - height, 0)
                bars.append(f"M{position + 0.1:.1f} {levels[position]:.1f}h.8v{height:.1f}h-.8z")
        paths[series] = "".join(bars)
    starts = (
        datetime.fromtimestamp(history.start + position * history.interval, UTC) for position in range(history.length)
    )
    form = "%H:%M:%S" if history.interval < 60 else "%b %d, %H:%M"
    labelled = [
        Bar(position, at.strftime(form), describe(position)) for position, at in enumerate(starts) if totals[position]
    ]
    return Chart(history.length, format_top(top) if labelled else "", paths, labelled)


def hit_rate_chart(history: History, hits: Sequence[float], misses: Sequence[float]) -> Chart:
    asked = [one + other for one, other in zip(hits, misses, strict=True)]
    shares = {
        series: [count / total if total else 0 for count, total in zip(counts, asked, strict=True)]
        for series, counts in {"hit": hits, "miss": misses}.items()
    }
    return bar_chart(history, shares, "{:.0%}".format, lambda at: f"{hits[at]:,.0f} of {asked[at]:,.0f} hit", top=1)


def _round_above(value: float) -> float:
    """Round up to 1, 2, 3, 4, 5, 6 or 8 times a power of ten, which suits the end of a scale."""
    if value <= 0:
        return 1
    power = 10.0 ** math.floor(math.log10(value))
    return next(factor * power for factor in (1, 2, 3, 4, 5, 6, 8, 10) if factor * power >= value)
