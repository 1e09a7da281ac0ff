"""A job's input, row by row. A row that is damaged is still a row, so that it can get its error."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from budwood.errors import FormatError
from budwood.io.paths import StrPath
from budwood.io.tables import Row as TableRow, Split, Table, find_column, find_data
from budwood.io.tables.table import FormatName
from budwood.server.limits import MAX_BODY_BYTES

MAX_ROW_CHARACTERS = MAX_BODY_BYTES
SPLITS: tuple[Split, ...] = ("test", "valid", "train")  # of a folder or a data set, by precedence


class Row(NamedTuple):
    """A row's position from 0, and what its file holds for it."""

    position: int
    written: TableRow

    @property
    def line(self) -> int:
        """Where it starts, from 1."""
        return self.written.line

    @property
    def text(self) -> str:
        """What its fingerprint covers."""
        text = self.written.text
        if len(text.rstrip("\r\n")) > MAX_ROW_CHARACTERS:
            return text[: MAX_ROW_CHARACTERS + 1]
        return text.strip().strip("\ufeff\x1a")


def open_table(input: StrPath, format: FormatName, layouts: Sequence[Sequence[str]]) -> Table:
    """The input. A CSV file's header must have all the columns of one of the layouts."""

    def select(names: list[str]) -> Sequence[str]:
        for columns in layouts:
            if all(find_column(names, column) for column in columns):
                return columns
        missing = next(column for column in layouts[0] if not find_column(names, column))
        raise FormatError(
            f"there is no column {missing!r} (found: {', '.join(repr(name[:40]) for name in names[:12])}); "
            "name the column of prompts with --prompt-column"
        )

    paths = find_data(input, *SPLITS)
    table = Table(paths, format, select=select, fallback="jsonl")
    # One damaged line must not turn JSON Lines into prose.
    could_be_prose = (format, paths[0].suffix.lower(), table.format) == ("auto", ".txt", "jsonl")
    if could_be_prose and not any(row.text.startswith("{") for row in read_rows(table)):
        return Table(paths, "text")
    return table


def read_rows(table: Table) -> Iterator[Row]:
    """Each row in turn."""
    return (Row(position, table[position]) for position in range(len(table)))
