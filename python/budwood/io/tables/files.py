"""Finding the rows in a data file: one pass notes where each lies, so that any can be read again alone."""

import csv
import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, TextIO

from budwood.errors import FormatError
from budwood.io.text import MAX_JSON_VALUES, check_structure, describe_json_error
from budwood.training.data.layouts import Columns, column_key

MAX_ROW_CHARACTERS = 1 << 26

_CHUNK_CHARACTERS = 1 << 20
_HEADER_LINES = 30  # how far down a table's header may stand, under titles and notes
_DELIMITERS = ",;\t|"
_BLANK = re.compile(r"[ \t\r\n\ufeff]*")
_TOO_LONG = f"this row is longer than {MAX_ROW_CHARACTERS:,} characters; split it into several"

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))  # the default is 128 KB


class RowError(FormatError):
    """A fault at a line of a file that the catcher will name."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


class Record(NamedTuple):
    """A row, and the line and bytes at which it stands."""

    value: Any
    line: int
    start: int
    end: int


class Cursor:
    """Reads decoded text with its line ends, and keeps count of the lines and bytes behind it."""

    def __init__(self, text: TextIO, codec: str, offset: int) -> None:
        self.text = text
        self.offset = offset
        self.line = 1  # of the next character
        self._codec = codec

    def lines(self) -> Iterator[str]:
        """The remaining lines; the counts include the one just yielded."""
        for line in iter(functools.partial(self.text.readline, MAX_ROW_CHARACTERS), ""):
            if len(line) == MAX_ROW_CHARACTERS:
                raise RowError(self.line, _TOO_LONG)
            self.offset += len(line.encode(self._codec))
            self.line += 1
            yield line

    def skip(self, text: str) -> None:
        """Count text that was read from the file directly."""
        self.offset += len(text.encode(self._codec))
        self.line += text.count("\n") or text.count("\r")


class Format(Protocol):
    """One way to write rows in a file."""

    def scan(self, cursor: Cursor) -> Iterator[Record]:
        """Every row, in order."""

    def parse(self, text: str) -> Any:
        """The value of the row whose text this is."""


class JsonLines:
    """A JSON object on each line."""

    def scan(self, cursor: Cursor) -> Iterator[Record]:
        """Every row, in order."""
        start = cursor.offset
        for line in cursor.lines():
            if line.lstrip("\ufeff").strip():
                try:
                    check_structure(line, "this row")
                    value = self.parse(line)
                except (ValueError, RecursionError) as error:
                    raise RowError(cursor.line - 1, _json_problem(error)) from None
                yield Record(value, cursor.line - 1, start, cursor.offset)
            start = cursor.offset

    def parse(self, text: str) -> Any:
        """The value of the row whose text this is."""
        return json.loads(text.lstrip("\ufeff").rstrip())  # `cat` leaves each file's mark behind


class JsonStream:
    """A JSON array of objects, or objects that each span several lines."""

    def scan(self, cursor: Cursor) -> Iterator[Record]:
        """Every row, in order."""
        window = _JsonWindow(cursor)
        while window.peek():
            if not window.accept("["):
                yield window.record()
                continue
            while not window.accept("]"):
                if not window.peek():
                    raise RowError(cursor.line, "the file ends before its array does; it may have been cut")
                yield window.record()
                if not window.accept(",") and window.peek() not in "]":
                    raise RowError(cursor.line, "this is not valid JSON: a comma is missing between rows")

    def parse(self, text: str) -> Any:
        """The value of the row whose text this is."""
        return json.loads(text)


class _JsonWindow:
    """The part of a JSON file that is in memory: at least one whole value."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._decoder = json.JSONDecoder()
        self._text = ""
        self._at = 0

    def peek(self) -> str:
        """The next character that is not blank; empty at the end."""
        while True:
            blank = _BLANK.match(self._text, self._at)
            assert blank
            self._advance(blank.end())
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def accept(self, character: str) -> bool:
        if found := self.peek() == character:
            self._advance(self._at + 1)
        return found

    def record(self) -> Record:
        line, start = self._cursor.line, self._cursor.offset
        while True:
            try:
                if len(self._text) - self._at > MAX_JSON_VALUES:  # only a huge row makes the window so large
                    check_structure(self._text[self._at :], "this row")
                value, end = self._decoder.raw_decode(self._text, self._at)
                check_structure(self._text[self._at : end], "this row")
            except json.JSONDecodeError as error:
                # Within an escape's length of the window's end, the fault may lie in where it was cut.
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (cut and self._extend()):
                    line += error.doc.count("\n", self._at, error.pos)
                    raise RowError(line, _json_problem(error, column=False)) from None
            except (ValueError, RecursionError) as error:
                raise RowError(line, _json_problem(error)) from None
            else:
                self._advance(end)
                return Record(value, line, start, self._cursor.offset)

    def _advance(self, to: int) -> None:
        self._cursor.skip(self._text[self._at : to])
        self._at = to

    def _extend(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_ROW_CHARACTERS:
            raise RowError(self._cursor.line, _TOO_LONG)
        more = self._cursor.text.read(max(held, _CHUNK_CHARACTERS))
        if more.endswith("\r"):  # keep a CRLF whole, so that it counts as one line end
            more += self._cursor.text.read(1)
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _json_problem(error: Exception, column: bool = True) -> str:
    if isinstance(error, FormatError):
        return str(error)
    if isinstance(error, json.JSONDecodeError):
        place = f" at column {error.colno}" if column else ""
        return f"this is not valid JSON: {describe_json_error(error)}{place}"
    return "this row nests too deeply" if isinstance(error, RecursionError) else "a number is too long"


class PlainText:
    """A row in each line, or in each paragraph."""

    def __init__(self, paragraphs: bool) -> None:
        self._paragraphs = paragraphs

    def scan(self, cursor: Cursor) -> Iterator[Record]:
        """Every row, in order."""
        held: list[str] = []
        start = end = cursor.offset
        first = cursor.line
        for line in itertools.chain(cursor.lines(), [""]):
            blank = not line.lstrip("\ufeff").strip()
            if not blank:
                held.append(line)
                end = cursor.offset
                if end - start > 4 * MAX_ROW_CHARACTERS:
                    raise RowError(first, _TOO_LONG)
            if blank or not self._paragraphs:
                if held:
                    yield Record(self.parse("".join(held)), first, start, end)
                held, start, first = [], cursor.offset, cursor.line

    def parse(self, text: str) -> Any:
        """The value of the row whose text this is."""
        return {"text": _unix_lines(text).lstrip("\ufeff").rstrip()}


class Table(NamedTuple):
    """CSV or TSV with a header."""

    header: list[str]
    header_line: int
    delimiter: str
    padded: bool  # a space follows each delimiter
    quoted: bool = True

    @classmethod
    def find(cls, head: list[str], columns: Columns) -> "Table | None":
        """The table whose header is the first of these lines to name columns that fit a layout."""
        for number, line in enumerate(head[:_HEADER_LINES], 1):
            fitting = [table for table in cls._readings(line, number) if columns.match(table.header)]
            if fitting:
                return max(fitting, key=lambda table: len(table.header))
        return None

    @classmethod
    def mismatch(cls, head: list[str], columns: Columns) -> RowError:
        """Why `find` found nothing, told of the line that looks most like a header."""
        tables = [table for n, line in enumerate(head[:_HEADER_LINES], 1) for table in cls._readings(line, n)]
        tables = [table for table in tables if any(table.header)]
        likeliest = next((table for table in tables if sum(map(bool, table.header)) > 1), None)
        if likeliest is None and tables:
            likeliest = tables[0]
        names = [name for name in likeliest.header if name] if likeliest else []
        return RowError(
            likeliest.header_line if likeliest else 1, f"in the header, {columns.mismatch(names)}"
        )

    @classmethod
    def _readings(cls, line: str, number: int) -> Iterator["Table"]:
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line.lstrip("\ufeff")], delimiter=delimiter, skipinitialspace=True), [])
            yield cls([cell.strip() for cell in cells], number, delimiter, f"{delimiter} " in line)

    def scan(self, cursor: Cursor) -> Iterator[Record]:
        """Every row, in order."""
        names = [column_key(name) for name in self.header]
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise RowError(self.header_line, f"two columns are called {repeated[0]!r}; rename one")
        lines = cursor.lines()
        for _ in range(self.header_line):
            next(lines)
        line, start = cursor.line, cursor.offset
        try:
            for cells in self._reader(lines):
                if any(cell.strip() for cell in cells[len(names) :]):
                    raise RowError(
                        line,
                        f"this row has {len(cells)} cells and the header {len(names)}; "
                        f"put double quotes around text that holds {self.delimiter!r}",
                    )
                if any(cell.strip() for cell in cells) and not self._repeats_header(cells):
                    yield Record(self._named(cells), line, start, cursor.offset)
                line, start = cursor.line, cursor.offset
        except csv.Error as error:
            raise QuotingError(
                line, f'a quoted cell is not closed properly ({error}); write a quote inside one as ""'
            ) from None

    def parse(self, text: str) -> Any:
        """The value of the row whose text this is."""
        return self._named(next(self._reader(iter([text]))))

    def _reader(self, lines: Iterator[str]) -> Iterator[list[str]]:
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.padded,
            strict=True,
        )

    def _repeats_header(self, cells: list[str]) -> bool:
        return [cell.lstrip("\ufeff").strip() for cell in cells] == self.header  # as in joined files

    def _named(self, cells: list[str]) -> dict[str, str | None]:
        values = itertools.chain(map(_unix_lines, cells), itertools.repeat(None))
        return {name: value for name, value in zip(self.header, values, strict=False) if name}


class QuotingError(RowError):
    """A table's quotes do not pair up."""


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
