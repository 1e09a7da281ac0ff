"""Checked collections of examples: a file that stays on disk, or rows that are already in memory."""

import codecs
import hashlib
import json
import os
import re
import weakref
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeAlias

from budwood.errors import DTypeError, FormatError, InvalidArgumentError, NotFoundError, StateError
from budwood.io.paths import StrPath, as_path, describe_failed_download, open_input
from budwood.io.tables import files as formats
from budwood.io.text import detect_encoding, open_text
from budwood.training.config import DataConfig
from budwood.training.data.layouts import Columns, Example, ExampleParser

Split: TypeAlias = Literal["train", "valid", "test"]
Data: TypeAlias = StrPath | Sequence[Mapping[str, Any] | str]

_KINDS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv", ".txt": "text"}
_SPLIT_NAMES = {
    "train": ("train", "training"),
    "valid": ("valid", "validation", "val", "dev"),
    "test": ("test",),
}
_FOREIGN_STARTS = {
    b"PAR1": "a Parquet file; export it as JSONL or CSV",
    b"ARROW1": "an Arrow file; export it as JSONL or CSV",
    b"PK\x03\x04": "a spreadsheet or a zip archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Office document; save it as CSV or plain text",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"%PDF-": "a PDF file; extract its text first",
}
_HEAD_CHARACTERS = 1 << 16
_MAX_SHAPES = 256


class Source(ABC):
    """Examples by index. Making one checks every row.

    Attributes:
        name: What messages call it.
        fingerprint: A hash of the examples, which is the same however they were written down.
        characters: Roughly how much text they hold.
        shapes: The first row with each order of roles; a chat template may refuse some orders.
    """

    def __init__(self, name: str, config: DataConfig) -> None:
        self.name = name
        self._parse = ExampleParser(config.columns)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Example: ...

    @abstractmethod
    def place(self, index: int) -> str:
        """Where a row stands, for a message."""

    def _check(self, values: Iterator[Any]) -> None:
        digest = hashlib.sha256()
        shapes: dict[tuple[str, ...], int] = {}
        self.characters = 0
        for index, value in enumerate(values):
            try:
                example = self._parse(value)
                content = _canonical(example)
            except FormatError as error:
                raise FormatError(f"{self.place(index)}: {error}") from None
            digest.update(content)
            self.characters += len(content)
            if example.replies and len(shapes) < _MAX_SHAPES:
                shapes.setdefault(tuple([message["role"] for message in example.messages]), index)
        if not len(self):
            raise FormatError(f"{self.name} has no rows")
        self.fingerprint = digest.hexdigest()
        self.shapes = list(shapes.values())


def _canonical(example: Example) -> bytes:
    parts = [example.text, repr(example.replies), json.dumps(example.tools) if example.tools else ""]
    for message in example.messages:
        parts += message.values() if len(message) == 2 else [json.dumps(message, ensure_ascii=False)]
    try:
        return "\0".join(parts).encode() + b"\xff"  # no UTF-8 holds that byte
    except UnicodeEncodeError:
        raise FormatError("the text holds half of a surrogate pair, such as \\ud83d; remove it") from None


class RowList(Source):
    """Rows that the caller holds: mappings, or strings of plain text."""

    def __init__(self, rows: Sequence[Mapping[str, Any] | str], name: str, config: DataConfig) -> None:
        super().__init__(name, config)
        self._rows = rows
        self._check(map(self._value, range(len(rows))))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        return self._parse(self._value(index))

    def place(self, index: int) -> str:
        """Where a row stands, for a message."""
        return f"{self.name}, index {index}"

    def _value(self, index: int) -> Any:
        row = self._rows[index]
        return {"text": row} if isinstance(row, str) else row


class DataFile(Source):
    """A file's rows, of which only the places are kept in memory. Several threads may read at once."""

    def __init__(self, path: Path, config: DataConfig) -> None:
        super().__init__(str(path), config)
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise FormatError(
                f"{path} is a pipe or a device, but rows are read many times; save it to a file"
            )
        self.path = path
        self._file = open_input(path)
        weakref.finalize(self, self._file.close)
        self._version = self._current_version()
        start = self._file.read(512)
        for magic, description in _FOREIGN_STARTS.items():
            if start.startswith(magic):
                raise FormatError(f"{path} is {description}")
        if stand_in := describe_failed_download(start):
            raise FormatError(f"{path} is {stand_in}")
        self._codec, self._text_start = detect_encoding(start)
        try:
            self._index_any(self._choose_format(config))
        except formats.RowError as error:
            raise FormatError(f"{path}, line {error.line}: {error}") from None

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Example:
        content = os.pread(self._file.fileno(), self._sizes[index], self._starts[index])
        if self._current_version() != self._version:
            raise StateError(f"{self.path} changed while it was being read; leave it alone during a run")
        return self._parse(self._format.parse(codecs.decode(content, self._codec)))

    def place(self, index: int) -> str:
        """Where a row stands, for a message."""
        return f"{self.path}, line {self._lines[index]}"

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    @contextmanager
    def _cursor(self) -> Iterator[formats.Cursor]:
        with open_text(self.path, newline="") as text:
            yield formats.Cursor(text, self._codec, self._text_start)

    def _choose_format(self, config: DataConfig) -> formats.Format:
        with self._cursor() as cursor:
            start = cursor.text.read(_HEAD_CHARACTERS)
        if "\0" in start:
            raise FormatError(
                f"{self.path} holds NUL characters; it must be JSONL, JSON, CSV, TSV or plain text"
            )
        if not start.strip():
            return formats.JsonLines()  # which finds no rows, or fails at the first
        head = re.split(r"\r\n?|\n", start)
        kind = {"jsonl": "json", "tsv": "csv"}.get(config.format, config.format)
        if kind == "auto":
            kind = _KINDS.get(self.path.suffix.lower(), "text")
            # Spreadsheets save tables as .txt, and JSONL turns up under any name.
            if re.match(r'\s*(\[\s*)?\{\s*"', start) and kind == "text":
                kind = "json"
            elif (
                kind == "text"
                and (table := formats.Table.find(head, config.columns))
                and not _may_be_prose(table, config.columns)
            ):
                kind = "csv"
        if kind == "text":
            return formats.PlainText(config.sample_by == "paragraph")
        if kind == "json":
            return formats.JsonStream() if re.match(r"\s*(\[|\{[ \t]*[\r\n])", start) else formats.JsonLines()
        table = formats.Table.find(head, config.columns)
        line = table.header_line if table else 1
        if line == len(head) and len(start) == _HEAD_CHARACTERS:  # that line goes on beyond `start`
            raise formats.RowError(
                line,
                f"the header must end within {_HEAD_CHARACTERS:,} characters; remove some columns",
            )
        if table is None:
            raise formats.Table.mismatch(head, config.columns)
        return table

    def _index_any(self, choice: formats.Format) -> None:
        try:
            self._index(choice)
        except formats.QuotingError as error:
            # TSV comes with CSV's quoting, and without any, where a cell may well begin with a quote.
            if not (isinstance(choice, formats.Table) and choice.delimiter == "\t"):
                raise
            try:
                self._index(choice._replace(quoted=False))
            except FormatError:
                raise error from None

    def _index(self, choice: formats.Format) -> None:
        self._format = choice
        self._starts, self._sizes, self._lines = array("Q"), array("I"), array("I")

        def values(cursor: formats.Cursor) -> Iterator[Any]:
            for value, line, start, end in choice.scan(cursor):
                self._starts.append(start)
                self._sizes.append(end - start)
                self._lines.append(line)
                yield value

        with self._cursor() as cursor:
            self._check(values(cursor))


def _may_be_prose(table: formats.Table, columns: Columns) -> bool:
    """Whether a header could be a line of plain text, such as "Images, text, and sound"."""
    parts = columns.match(table.header) or {}
    is_one_common_word = columns == Columns() and parts.keys().isdisjoint(("prompt", "instruction"))
    return len(table.header) == 1 or (table.padded and is_one_common_word)


def open_source(data: Data, config: DataConfig, *splits: Split) -> Source:
    """Check and index rows, a file, or a folder's file for the first of `splits` that it has."""
    if not isinstance(data, str | os.PathLike):
        if isinstance(data, Mapping | bytes) or not (
            hasattr(data, "__len__") and hasattr(data, "__getitem__")
        ):
            raise DTypeError(f"data must be a path or a list of rows, not {type(data).__name__}")
        return RowList(data, f"the {splits[0]} data", config)
    path = as_path(data)
    if not path.is_dir():
        return DataFile(path, config)
    for split in splits:
        if found := find_split(path, split):
            return DataFile(found, config)
    raise NotFoundError(
        f"{path} has no {splits[0]}.jsonl (or .json, .csv, .tsv, .txt); add one, or name a file itself"
    )


def find_split(data: Data, split: Split) -> Path | None:
    """A split's file, if `data` is a folder that has one."""
    if not isinstance(data, str | os.PathLike) or not as_path(data).is_dir():
        return None
    found = sorted(
        path
        for path in as_path(data).iterdir()
        if path.stem.lower() in _SPLIT_NAMES[split] and path.suffix.lower() in _KINDS
    )
    if len(found) > 1:
        raise InvalidArgumentError(
            f"{data} has both {found[0].name} and {found[1].name}; remove one, or name the file itself"
        )
    return found[0] if found else None
