"""The Jinja filters that format numbers, times and messages for the pages."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from markupsafe import Markup

from farm.spec.reports import printable
from farm.spec.settings import format_size

# This stands in for a missing value.
NOTHING = "\N{EN DASH}"
# Each state has a sign, so that none is told by colour alone.
SIGNS = {
    "hit": "●",
    **dict.fromkeys(("compiled", "succeeded", "idle"), "✓"),
    **dict.fromkeys(("failed", "refused", "gone"), "✕"),
    **dict.fromkeys(("running", "busy"), "▸"),
    **dict.fromkeys(("queued", "starting"), "·"),
    **dict.fromkeys(("cancelled", "resting"), NOTHING),
}


def number(value: float) -> str:
    """Format a number with about three digits. A small one that is not zero never shows as 0."""
    if 0 < value < 0.01:
        return "<0.01"
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 1 if value >= 1 else 2):g}"


def counted(count: float, noun: str, plural: str = "") -> str:
    return f"{count:,.0f} {noun if count == 1 else plural or f'{noun}s'}"


def percent(share: float | None) -> str:
    """Format a share. Rounding never makes it 0% or 100% unless it is exactly that."""
    if share is None:
        return NOTHING
    if share > 1:
        return f"{share:,.0%}" if share >= 1.01 else ">100%"
    if share in (0, 1) or 0.01 <= share <= 0.99:
        return f"{share:.0%}"
    return "<1%" if share < 0.01 else ">99%"


def duration(seconds: float) -> str:
    """Format seconds in the units that suit them, such as `31 ms`, `4.2 s` or `1 h 2 min`."""
    # Each threshold below is where rounding would carry into the next unit or digit, as from 59.5 s to 1 min.
    if 0 < seconds < 0.0001:
        return "<0.1 ms"
    if 0 < seconds < 0.9995:
        decimals = 1 if seconds < 0.00995 else 0
        return f"{seconds * 1000:.{decimals}f} ms"
    if seconds < 59.5:
        decimals = 1 if seconds < 9.95 else 0
        return f"{round(max(seconds, 0), decimals):g} s"
    if seconds < 3599.5:
        large, small, units = *divmod(round(seconds), 60), ("min", "s")
    else:
        large, small, units = *divmod(round(seconds / 60), 60), ("h", "min")
    return f"{large:,} {units[0]}" + (f" {small} {units[1]}" if small and large < 100 else "")


def size(count: int) -> str:
    return format_size(int(count))


def moment(at: datetime | float) -> Markup:
    """Return a <time> element. A script adds how long ago that was, so the markup does not change as time passes."""
    at = at if isinstance(at, datetime) else datetime.fromtimestamp(at, UTC)
    return Markup('<time datetime="{0:%Y-%m-%dT%H:%M:%SZ}">{0:%Y-%m-%d %H:%M} UTC</time>').format(at)


def with_code(message: str) -> Markup:
    """Escape a message, and turn the parts between backticks into <code> elements."""
    parts = re.split(r"`([^`]+)`", printable(message))
    # The split keeps what its group captured, so the odd parts are those that were between backticks.
    return Markup().join(Markup("<code>{}</code>").format(part) if at % 2 else part for at, part in enumerate(parts))


def sentence(message: str) -> Markup:
    """Capitalize and punctuate one of the farm's messages, which are written to follow "error: "."""
    return with_code(message[:1].upper() + message[1:] + "." * (not message.endswith((".", "?"))))


FILTERS: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (number, counted, percent, duration, size, moment, sentence, with_code, printable)
}
