"""Plain text for a terminal. Every string that came from a file passes through `printable` here."""

import textwrap
from collections.abc import Iterable, Sequence

from budwood.terminal import display_width, printable

WIDTH = 100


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


def dimensions(shape: Sequence[int] | None) -> str:
    """A shape as `320x768`."""
    return "-" if shape is None else "x".join(map(str, shape)) or "scalar"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, left: Sequence[int] = (0,)) -> list[str]:
    """Aligned lines. The columns in `left` are text, and the others figures."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(display_width, column)) for column in zip(*cells, strict=True)]

    def padded(index: int, cell: str) -> str:
        padding = " " * (widths[index] - display_width(cell))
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
