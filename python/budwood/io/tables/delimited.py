"""CSV and TSV: finding the header, under any titles, and the rows below it."""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sized
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from budwood.errors import FormatError
from budwood.io.tables.formats import MAX_ROW_CHARACTERS, Cursor, Position, RowError, unix_lines

# Gives what the caller would use of a header, or raises a FormatError that says what is missing.
Select: TypeAlias = Callable[[list[str]], Sized]
# Gives the columns of a table with no header from its first row's cells, or None.
Guess: TypeAlias = Callable[[list[str]], list[str] | None]

_HEADER_LINES = 30  # how far down a header may stand
_DELIMITERS = ",;\t|"

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))  # the default is 128 KB


class QuotingError(RowError):
    """A table's quotes do not pair up."""


def column_key(name: str) -> str:
    """What the spellings of one column's name have in common."""
    return " ".join(name.replace("_", " ").casefold().split())


def find_column(names: Collection[str], wanted: str) -> str | None:
    """The name that spells `wanted`, exactly if one does."""
    if wanted in names:
        return wanted
    return next((name for name in names if column_key(name) == column_key(wanted)), None)


class Delimited(NamedTuple):
    """A table with a header."""

    header: list[str]
    header_line: int
    delimiter: str
    padded: bool  # a space follows each delimiter
    quoted: bool = True
    trusts_quotes: bool = False
    name: str = "csv"

    def scan(self, cursor: Cursor) -> Iterator[Position]:
        """Where each row starts."""
        names = Counter(filter(None, map(column_key, self.header)))
        if repeated := [name for name, count in names.items() if count > 1]:
            raise RowError(self.header_line, f"two columns are called {repeated[0]!r}; rename one")
        lines = cursor.lines()
        above = [next(lines) for _ in range(self.header_line)]
        # Joined files repeat the header, and a table copied from Markdown ends as it began.
        no_rows = [self.header, *(["```"] for line in above if line.startswith("```"))]
        start = cursor.position
        try:
            for cells in self._reader(lines):
                if self.quoted and not self.trusts_quotes and self._swallowed_tabs(cells):
                    raise csv.Error("it runs over whole rows")
                bare = [cell.lstrip("\ufeff").strip() for cell in cells]
                if any(bare) and bare not in no_rows:
                    yield start
                start = cursor.position
        except csv.Error as error:
            raise QuotingError(
                start.line, f'a quoted cell is not closed properly ({error}); write a quote inside one as ""'
            ) from None

    def parse(self, text: str) -> Any:
        """The value of the row whose text this is. Cells that a short row lacks are None."""
        cells = next(self._reader([text]))
        if any(cell.strip() for cell in cells[len(self.header) :]):
            raise FormatError(
                f"this row has {len(cells)} cells and the header {len(self.header)}; "
                f"put double quotes around text that holds {self.delimiter!r}"
            )
        values = itertools.chain(map(unix_lines, cells), itertools.repeat(None))
        return {name: value for name, value in zip(self.header, values, strict=False) if name}

    def _swallowed_tabs(self, cells: list[str]) -> bool:
        """Whether quotes joined the cells of lines that each have exactly the header's count."""
        if self.delimiter != "\t" or not any("\t" in cell for cell in cells):
            return False
        lines = filter(None, unix_lines("\t".join(cells)).split("\n"))
        return all(line.count("\t") + 1 == len(self.header) for line in lines)

    def _reader(self, lines: Iterable[str]) -> Iterator[list[str]]:
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(
            lines, delimiter=self.delimiter, quoting=quoting, skipinitialspace=self.padded, strict=True
        )


def find_header(lines: list[str], select: Select, guess: Guess | None = None) -> Delimited:
    """The table whose header is the first of the lines that `select` accepts, by any delimiter."""
    readings = [
        table for number, line in enumerate(lines[:_HEADER_LINES], 1) for table in _split(line, number)
    ]
    for table in readings:
        with suppress(FormatError):
            if len(select(table.header)) > 1 or not any(_heads(other, table) for other in readings):
                return table
    for table in readings:
        if guess and table.header_line == 1 and (names := guess(table.header)):
            return Delimited(names, 0, table.delimiter, padded=False)
    likeliest = max(readings, key=lambda table: min(sum(map(bool, table.header)), 2))
    try:
        select([name for name in likeliest.header if name])
    except FormatError as error:
        raise RowError(likeliest.header_line, f"in the header, {error}") from None
    return likeliest


def _heads(header: Delimited, row: Delimited) -> bool:
    """Whether an earlier line is no title, but the header of a row that happens to hold a column's name."""
    is_prose = header.padded and not row.padded
    # pandas gives its index no name.
    names = sum(map(bool, header.header)) + (len(header.header) > 2 and not header.header[0])
    fits = header.delimiter == row.delimiter and names >= max(2, sum(map(bool, row.header)))
    return fits and not is_prose and header.header_line < row.header_line


def _split(line: str, number: int) -> list[Delimited]:
    """A line as a header under each delimiter, with the most columns first."""
    tables = []
    for delimiter in _DELIMITERS:
        cells = next(csv.reader([line.lstrip("\ufeff")], delimiter=delimiter, skipinitialspace=True), [])
        tables.append(Delimited([cell.strip() for cell in cells], number, delimiter, f"{delimiter} " in line))
    return sorted(tables, key=lambda table: -len(table.header))
