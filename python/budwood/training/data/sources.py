"""A checked collection of examples, from a file that stays on disk or from rows in memory."""

import hashlib
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Generic, TypeAlias

from budwood.errors import DTypeError, FormatError
from budwood.io.paths import StrPath
from budwood.io.tables import Split, Table, find_data
from budwood.training.data.columns import E, RowParser
from budwood.training.data.config import DataConfig
from budwood.training.data.layouts import ExampleParser

Rows: TypeAlias = Sequence[Mapping[str, Any] | str]
Data: TypeAlias = StrPath | Rows

_MAX_SHAPES = 256


class Source(Generic[E]):
    """Examples by index. Making one checks every row. Several threads may read at once.

    Attributes:
        name: What messages call it.
        fingerprint: A hash of the examples, which is the same however they were written down.
        characters: Roughly how much text they hold.
        shapes: The first row of each shape that the parser tells apart.
    """

    def __init__(self, rows: Table | Rows, name: str, parser: RowParser[E]) -> None:
        if not len(rows):
            raise FormatError(f"{name} has no rows")
        self.name = name
        self._rows = rows
        self._parser = parser
        digest = hashlib.sha256()
        shapes: dict[Hashable, int] = {}
        self.characters = 0
        for index in range(len(rows)):
            example = self[index]
            try:
                content = parser.serialize(example).encode() + b"\xff"  # no UTF-8 holds that byte
            except UnicodeEncodeError:
                problem = "the text holds half of a surrogate pair, such as \\ud83d; remove it"
                raise FormatError(f"{self.place(index)}: {problem}") from None
            digest.update(content)
            self.characters += len(content)
            if len(shapes) < _MAX_SHAPES and (shape := parser.shape(example)):
                shapes.setdefault(shape, index)
        self.fingerprint = digest.hexdigest()
        self.shapes = list(shapes.values())

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> E:
        try:
            return self._parser(self.row(index))
        except FormatError as error:
            raise FormatError(f"{self.place(index, error)}: {error}") from None

    def row(self, index: int) -> Any:
        """A row's columns, as they were written."""
        if isinstance(self._rows, Table):
            return self._rows[index].value()
        row = self._rows[index]
        return {"text": row} if isinstance(row, str) else row

    def place(self, index: int, error: Exception | None = None) -> str:
        """Where a row stands, or the fault in it, for a message."""
        return (
            self._rows.place(index, error) if isinstance(self._rows, Table) else f"{self.name}, index {index}"
        )


def open_source(
    data: Data, config: DataConfig, *splits: Split, parser: RowParser[Any] | None = None
) -> Source[Any]:
    """Check and index rows, a file, or a folder's file for the first of `splits` that it has."""
    parser = parser or ExampleParser(config.columns)
    if not isinstance(data, str | os.PathLike):
        if isinstance(data, Mapping | bytes) or not (
            hasattr(data, "__len__") and hasattr(data, "__getitem__")
        ):
            raise DTypeError(f"data must be a path or a list of rows, not {type(data).__name__}")
        return Source(data, f"the {splits[0]} data", parser)
    path = find_data(data, *splits)
    if path.exists() and not path.is_file():
        raise FormatError(f"{path} is a pipe or a device, but each rank reads the rows; save it to a file")
    table = Table(path, config.format, config.sample_by, parser.match, named=bool(parser.named))
    return Source(table, str(path), parser)
