"""A checked collection of examples, from a file that stays on disk or from rows in memory."""

import copy
import hashlib
import os
from array import array
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from budwood.errors import DTypeError, FormatError, InvalidArgumentError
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
        unused: The columns that no example takes anything from.
        paths: Its files.
    """

    def __init__(
        self, rows: Table | Rows, name: str, parser: RowParser[E], paths: Sequence[Path] = ()
    ) -> None:
        if not len(rows):
            raise FormatError(f"{name} has no rows")
        self.name = name
        self._rows = rows
        self._parser = parser
        self.paths = paths
        self._indices: Sequence[int] = range(len(rows))
        parser.unused = {}
        self._scan()
        self.unused, self.unused_hint = list(parser.unused), parser.unused_hint

    def split(self, fraction: float, seed: int) -> tuple[Self, Self]:
        """The rest of the rows, and a random share of them. Both keep their order."""
        held = max(1, round(fraction * len(self)))
        if held >= len(self):
            raise InvalidArgumentError(f"--valid-fraction leaves none of the {len(self)} rows to train on")
        order = np.random.PCG64([seed, 0, 0, 1]).random_raw(len(self)).argsort()
        rest, share = self._subset(np.sort(order[held:])), self._subset(np.sort(order[:held]))
        share.unused = []
        return rest, share

    def thinned(self, rows: int | None) -> Self:
        """At most so many rows, spread evenly."""
        return self._subset(np.arange(rows) * len(self) // rows) if rows and rows < len(self) else self

    def _subset(self, indices: NDArray[Any]) -> Self:
        part = copy.copy(self)
        part._indices = array("q", map(self._indices.__getitem__, indices.tolist()))
        part._scan()
        return part

    def _scan(self) -> None:
        parser, digest = self._parser, hashlib.sha256()
        shapes: dict[Hashable, int] = {}
        self.characters = 0
        for index, example in enumerate(self):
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
        return len(self._indices)

    def __iter__(self) -> Iterator[E]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> E:
        try:
            return self._parser(self.row(index))
        except FormatError as error:
            raise FormatError(f"{self.place(index, error)}: {error}") from None

    def row(self, index: int) -> Any:
        """A row's columns, as they were written."""
        index = self._indices[index]
        if isinstance(self._rows, Table):
            return self._rows[index].value()
        row = self._rows[index]
        return {"text": row} if isinstance(row, str) else row

    def place(self, index: int, error: Exception | None = None) -> str:
        """Where a row stands, or the fault in it, for a message."""
        index = self._indices[index]
        return (
            self._rows.place(index, error) if isinstance(self._rows, Table) else f"{self.name}, index {index}"
        )


def open_source(
    data: Data, config: DataConfig, *splits: Split, parser: RowParser[Any] | None = None
) -> Source[Any]:
    """Check and index rows, a file, or a folder's file for the first of `splits` that it has."""
    parser = parser or ExampleParser(config.columns)
    if isinstance(data, str | os.PathLike):
        return open_files(find_data(data, *splits), config, parser)
    rows: Any = data
    if hasattr(rows, "iloc"):  # indexing a DataFrame gives its columns
        rows = rows.to_dict("records") if rows.ndim == 2 else rows.tolist()
    if isinstance(rows, Mapping | bytes) or not (hasattr(rows, "__len__") and hasattr(rows, "__getitem__")):
        raise DTypeError(f"data must be a path or a list of rows, not {type(data).__name__}")
    return Source(rows, f"the {splits[0]} data", parser)


def open_files(paths: list[Path], config: DataConfig, parser: RowParser[E]) -> Source[E]:
    """Check and index a file, or its shards."""
    if paths[0].exists() and not paths[0].is_file():
        raise FormatError(
            f"{paths[0]} is a pipe or a device, but each rank reads the rows; save it to a file"
        )
    table = Table(
        paths,
        config.format,
        config.sample_by,
        parser.match,
        named=bool(parser.named),
        guess=parser.unnamed_columns,
    )
    return Source(table, str(paths[0]), parser, paths)
