"""Suggestions for misspelt names."""

from collections.abc import Iterable
from difflib import get_close_matches


def suggest(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """Return a sentence that offers the nearest known name, or `otherwise` when none is near."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = get_close_matches(word.lower()[:200], by_lower_case, n=1)
    return f"Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else otherwise
