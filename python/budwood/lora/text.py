"""Plain text for a terminal. Every string that came from a file passes through `printable` here."""

import math
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence

from budwood.terminal import printable

WIDTH = 100


def some(names: Sequence[str], most: int = 3) -> str:
    """The first few names, and a count of the rest."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def counted(number: int, noun: str) -> str:
    """`1 module`, `2 modules`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def number(value: float | None, digits: int = 4) -> str:
    """A figure to a few significant digits, or a dash if there is none."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e12 else f"{value:.{digits}g}"


def percent(share: float | None) -> str:
    """A share as a percentage, with enough digits that a small one is not shown as zero."""
    if share is None:
        return "-"
    return f"{share:.0%}" if share >= 0.9995 or share == 0 else f"{100 * share:.3g}%"


def file_size(size: float) -> str:
    """Bytes in decimal units."""
    power = min(int(math.log10(max(size, 1))) // 3, 4)
    return f"{size / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{size:.0f} B"


def dimensions(shape: Sequence[int] | None) -> str:
    """A shape as `320x768`."""
    return "-" if shape is None else "x".join(map(str, shape)) or "scalar"


def shorten(text: str, most: int) -> str:
    """The text, cut to a length."""
    return text if len(text) <= most else text[: most - 3] + "..."


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, left: Sequence[int] = (0,)) -> list[str]:
    """Aligned lines. The columns in `left` are text, and the others figures."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(_columns, column)) for column in zip(*cells, strict=True)]

    def padded(index: int, cell: str) -> str:
        padding = " " * (widths[index] - _columns(cell))
        return cell + padding if index in left else padding + cell

    return ["  " + "  ".join(padded(i, cell) for i, cell in enumerate(row)).rstrip() for row in cells]


def fields(pairs: Sequence[tuple[str, str]]) -> list[str]:
    """Labelled values, wrapped under themselves."""
    width = min(max((len(printable(label)) for label, _ in pairs), default=0), 36)
    return [line for label, value in pairs for line in wrapped(value, f"  {printable(label):{width}}  ")]


def wrapped(text: str, lead: str = "") -> list[str]:
    """A paragraph that starts with `lead` and hangs under it. Names and hashes are never broken."""
    lines = textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines or [lead.rstrip()]


def with_notes(lines: Sequence[str], notes: Iterable[str]) -> str:
    """A result's text, with its notes below."""
    return "\n".join([*lines, *(line for note in notes for line in wrapped(note, "note: "))])


def _columns(text: str) -> int:
    return len(text) + (0 if text.isascii() else sum(unicodedata.east_asian_width(c) in "WF" for c in text))
