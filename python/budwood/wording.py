"""Counts, sizes and lists of names, as messages and reports give them."""

import math
from collections.abc import Callable, Sequence


def some(names: Sequence[str], most: int = 3, spell: Callable[[str], str] = str) -> str:
    """The first few names, and a count of the rest."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(spell, names[:most])) + rest


def counted(number: int, noun: str) -> str:
    """`1 module`, `2 modules`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def file_size(size: float) -> str:
    """Bytes in decimal units."""
    power = min(int(math.log10(max(size, 1))) // 3, 4)
    return f"{size / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{size:.0f} B"


def shorten(text: str, most: int) -> str:
    """The text, cut to a length."""
    return text if len(text) <= most else text[: most - 3] + "..."
