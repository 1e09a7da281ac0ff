"""A file of rows, of which only the places are kept in memory."""

import json
import operator
import os
import re
import shutil
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, TextIO, TypeAlias

from budwood.errors import FormatError, StateError
from budwood.io.paths import describe_failed_download, open_input, starts_with
from budwood.io.tables.delimited import Delimited, Guess, QuotingError, Select, find_header
from budwood.io.tables.formats import Cursor, Format, JsonArray, JsonLines, PlainText, RowError, count_lines
from budwood.io.tables.parquet import MAGIC as PARQUET, read_parquet
from budwood.io.text import detect_encoding

FormatName: TypeAlias = Literal["auto", "jsonl", "json", "csv", "tsv", "text"]

SUFFIXES = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
    ".parquet": "json",
}
_FOREIGN_STARTS = {
    PARQUET: "a Parquet stream; save it to a file",
    b"ARROW1": "an Arrow file; export it as JSONL or CSV",
    b"PK\x03\x04": "a spreadsheet or a zip archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Office document; save it as CSV or plain text",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"%PDF-": "a PDF file; extract its text first",
}
_HEAD_CHARACTERS = 1 << 16
_LONG_HEADER = f"the header must end within {_HEAD_CHARACTERS:,} characters; remove some columns"
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


class Row(NamedTuple):
    """A row as it is written: its first line's number, and its text, with stray bytes as surrogates."""

    line: int
    text: str
    format: Format

    def value(self) -> Any:
        """The row's columns. A `FormatError` concerns this row alone, and does not name the file."""
        if not self.text.isascii() and (stray := _STRAY_BYTE.search(self.text)):
            line = self.line + count_lines(self.text[: stray.start()])
            raise RowError(
                line,
                f"this is not UTF-8 text: byte 0x{ord(stray[0]) & 0xFF:02x} on line {line} does not fit; "
                "save the file as UTF-8",
            )
        try:
            return self.format.parse(self.text)
        except RowError as error:
            raise RowError(self.line + error.line, str(error)) from None


class Table(Sequence[Row]):
    """The rows of a file. Opening it reads it through once; then several threads may ask for any row.

    Args:
        path: A file, or the shards of one. Shards, Parquet and pipes are copied to a temporary file.
        format: By default, told from the name and the first lines.
        sample_by: What makes one row of plain text.
        select: Recognises the header of a CSV file. By default it is the first line that is not blank.
        named: The user has named columns, so a text file that has them is a table even if it could be prose.
        fallback: The format of a file whose name and first lines tell nothing.
        trusts_quotes: Let a quoted cell of a TSV file run over lines that look like rows.
        guess: Names the columns of a CSV file in which `select` finds no header.
    """

    def __init__(
        self,
        path: Path | Sequence[Path],
        format: FormatName = "auto",
        sample_by: Literal["line", "paragraph"] = "line",
        select: Select | None = None,
        *,
        named: bool = False,
        fallback: Literal["text", "jsonl"] = "text",
        trusts_quotes: bool = False,
        guess: Guess | None = None,
    ) -> None:
        shards = [path] if isinstance(path, Path) else path
        self.path = path = shards[0]
        self._unit = "line"
        if len(shards) > 1:
            options: Any = {
                "named": named,
                "fallback": fallback,
                "trusts_quotes": trusts_quotes,
                "guess": guess,
            }
            tables = (Table(shard, format, sample_by, select, **options) for shard in shards)
            self._file, self._unit = _as_json_lines(row for table in tables for row in table.values()), "row"
        elif starts_with(path, PARQUET):
            self._file, self._unit = _as_json_lines(read_parquet(path)), "row"
        else:
            self._file = _open_seekable(path)
        format = "jsonl" if self._unit == "row" else format
        weakref.finalize(self, self._file.close)
        self._version = self._current_version()
        start = self._file.read(512)
        foreign = (kind for magic, kind in _FOREIGN_STARTS.items() if start.startswith(magic))
        if description := next(foreign, None) or describe_failed_download(start):
            raise FormatError(f"{path} is {description}")
        self._codec, self._text_start = detect_encoding(start)
        self._errors = "surrogateescape" if self._codec == "utf-8" else "strict"
        try:
            chosen = self._choose_format(format, select or _any_header, named, fallback, guess)
            if isinstance(chosen, Delimited):
                chosen = chosen._replace(trusts_quotes=trusts_quotes)
            self._index_any(chosen or PlainText(sample_by == "paragraph"))
        except RowError as error:
            raise FormatError(f"{path}, line {error.line}: {error}") from None
        if not self:
            raise FormatError(f"{path} has no rows")

    @property
    def format(self) -> str:
        """What the file was read as: jsonl, json, csv or text."""
        return self._format.name

    @property
    def header(self) -> list[str] | None:
        """The columns of a CSV file."""
        return self._format.header if isinstance(self._format, Delimited) else None

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        index = operator.index(index)
        content = os.pread(self._file.fileno(), self._sizes[index], self._starts[index])
        if self._current_version() != self._version:
            raise StateError(f"{self.path} changed while it was being read; leave it alone during a run")
        return Row(self._lines[index], content.decode(self._codec, self._errors), self._format)

    def values(self) -> Iterator[Any]:
        """Each row's columns."""
        for index, row in enumerate(self):
            try:
                yield row.value()
            except FormatError as error:
                raise FormatError(f"{self.place(index, error)}: {error}") from None

    def place(self, index: int, error: Exception | None = None) -> str:
        """Where a row stands, or the fault that `error` found in it, for a message."""
        return (
            f"{self.path}, {self._unit} {error.line if isinstance(error, RowError) else self._lines[index]}"
        )

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    @contextmanager
    def _text(self) -> Iterator[TextIO]:
        descriptor = self._file.fileno()
        os.lseek(descriptor, self._text_start, os.SEEK_SET)
        try:
            with open(
                descriptor, encoding=self._codec, errors=self._errors, newline="", closefd=False
            ) as text:
                yield text
        except UnicodeDecodeError as error:
            raise FormatError(f"{self.path} is not {self._codec.upper()} text ({error.reason})") from None

    def _choose_format(
        self, kind: str, select: Select, named: bool, fallback: str, guess: Guess | None
    ) -> Format | None:
        """None stands for plain text."""
        with self._text() as text:
            head = text.read(_HEAD_CHARACTERS)
        if "\0" in head:
            raise FormatError(
                f"{self.path} holds NUL characters; it must be JSONL, JSON, CSV, TSV or plain text"
            )
        if not head.strip():
            return JsonLines()  # which finds no rows, or fails at the first
        lines = re.split(r"\r\n?|\n", head)
        if kind == "auto":
            kind = SUFFIXES.get(self.path.suffix.lower(), "text")
            # Spreadsheets save tables as .txt, and JSONL turns up under any name.
            if kind == "text" and re.match(r'\s*(\[\s*)?\{\s*"', head):
                kind = "json"
            elif kind == "text":
                kind = "csv" if _is_table(lines, select, named) else fallback
        if kind == "text":
            return None
        if kind in ("json", "jsonl"):
            return JsonArray() if re.match(r"\s*(\[\s*([{\]]|$)|[\[{][ \t]*[\r\n])", head) else JsonLines()
        if len(head) == _HEAD_CHARACTERS and len(lines) == 1:
            raise RowError(1, _LONG_HEADER)
        table = find_header(lines, select, guess)
        if len(head) == _HEAD_CHARACTERS and len(lines) == table.header_line:
            raise RowError(table.header_line, _LONG_HEADER)
        return table

    def _index_any(self, format: Format) -> None:
        try:
            self._index(format)
        except QuotingError:
            # TSV comes with CSV's quoting, and without any, where a cell may well begin with a quote.
            if not (isinstance(format, Delimited) and format.delimiter == "\t"):
                raise
            self._index(format._replace(quoted=False))

    def _index(self, format: Format) -> None:
        self._format = format
        self._starts, self._sizes, self._lines = array("Q"), array("I"), array("I")
        with self._text() as text:
            cursor = Cursor(text, self._text_start)
            for line, offset in format.scan(cursor):
                self._starts.append(offset)
                self._sizes.append(cursor.position.offset - offset)
                self._lines.append(line)


def _open_seekable(path: Path) -> IO[bytes]:
    file = open_input(path)
    if path.is_file():
        return file
    copy = tempfile.TemporaryFile()  # noqa: SIM115 - the table closes it
    with file:
        shutil.copyfileobj(file, copy)
    copy.seek(0)
    return copy


def _as_json_lines(rows: Iterable[Any]) -> IO[bytes]:
    copy = tempfile.TemporaryFile()  # noqa: SIM115 - the table closes it
    copy.writelines(json.dumps(row, default=str).encode() + b"\n" for row in rows)
    copy.seek(0)
    return copy


def _any_header(names: list[str]) -> list[str]:
    if not any(names):
        raise FormatError("no column has a name")
    return names


def _is_table(lines: list[str], select: Select, named: bool) -> bool:
    """Whether the lines have a header that is no line of prose, such as "Images, text, and sound"."""
    with suppress(RowError):
        table = find_header(lines, select)
        return len(table.header) > 1 and (named or not table.padded or len(select(table.header)) > 1)
    return False
