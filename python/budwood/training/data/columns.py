"""Which of a row's columns fills each part of an example, and reading the cells."""

import json
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from budwood.errors import FormatError
from budwood.io.tables import column_key
from budwood.io.text import parse_json

E = TypeVar("E")

NAMEABLE = ("text", "prompt", "completion", "messages", "system")  # each has a --PART-column
_JSON_NAMES = {bool: "true or false", int: "a number", float: "a number", list: "a list", dict: "an object"}


class Layout(NamedTuple):
    """One way to spread an example over columns, by the usual names of its parts."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


class Cells(NamedTuple):
    """A row, and its column for each part of the layout that it fits."""

    row: Mapping[str, Any]
    columns: Mapping[str, str]

    def get(self, part: str) -> Any:
        """A part's value, or None."""
        return self.row[self.columns[part]] if part in self.columns else None

    def text(self, part: str, optional: bool = False) -> str:
        """A part that must be text."""
        value = "" if optional and self.get(part) is None else self.get(part)
        if not isinstance(value, str):
            raise FormatError(f"{self.columns[part]!r} is {_kind(value)}; it must be text")
        return value

    def items(self, part: str) -> list[Any]:
        """A part that must be a list, which a table's cell holds as JSON."""
        value = self.get(part)
        if isinstance(value, str):
            value = parse_json(value, f"the list in {self.columns[part]!r}")
        if not isinstance(value, list):
            raise FormatError(f"{self.columns[part]!r} is {_kind(value)}; it must be a list")
        return value


class RowParser(ABC, Generic[E]):
    """Turns rows into one objective's examples. Its `FormatError`s do not say where the row came from."""

    layouts: ClassVar[tuple[Layout, ...]]  # by precedence

    def __init__(self, named: Mapping[str, str] | None = None) -> None:
        """`named` has the user's names for the parts whose columns are not called as usual."""
        self.named = named or {}
        self._last_match: tuple[tuple[Any, ...] | None, dict[str, str]] = (None, {})

    def __call__(self, row: Any) -> E:
        """The example in one JSON value or table row."""
        if not isinstance(row, dict | Mapping):
            raise FormatError(f"a row must be an object with named columns, not {_kind(row)}")
        names, columns = self._last_match
        if names != tuple(row):
            columns = self.match(map(str, row))
            self._last_match = (tuple(row), columns)
        if None in row.values():
            # Tools that merge data sets fill the other layouts' columns with nulls.
            with suppress(FormatError):
                columns = self.match(str(name) for name in row if row[name] is not None)
        return self.build(Cells(row, columns))

    @abstractmethod
    def build(self, cells: Cells) -> E:
        """The example in a row."""

    def serialize(self, example: E) -> str:
        """What identifies an example, however it was written down."""
        return json.dumps(example, ensure_ascii=False, default=repr)

    def shape(self, example: E) -> Hashable:
        """What a chat template may refuse an example for. One of each shape is tried before training."""
        return None

    def match(self, names: Iterable[str]) -> dict[str, str]:
        """The column for each part of the first layout that the names fit, whatever their letter case."""
        names = list(names)
        spellings = {column_key(name): name for name in names}

        def find(part: str) -> str | None:
            wanted = self.named.get(part, part)
            return wanted if wanted in names else spellings.get(column_key(wanted))

        found = f"(found: {', '.join(repr(name[:40]) for name in names[:12]) or 'none'})"
        for part, wanted in self.named.items():
            if find(part) is None:
                raise FormatError(f"there is no column {wanted!r} {found}")
        chosen = [layout for layout in self.layouts if self.named.keys() & layout.required]
        problem = None
        for required, optional in chosen or self.layouts:
            missing = [part for part in required if find(part) is None]
            # Half a pair is a mistake, not a reason to fall back on a single column.
            if not missing and not (problem and len(required) == 1):
                return {part: name for part in (*required, *optional) if (name := find(part)) is not None}
            if 0 < len(missing) < len(required):
                problem = problem or f"there is no column {missing[0]!r}"
        choices = "; ".join(" and ".join(f"`{part}`" for part in required) for required, _ in self.layouts)
        flags = [f"--{part}-column" for required, _ in self.layouts for part in required if part in NAMEABLE]
        raise FormatError(
            f"{problem or 'no known columns'} {found}. Rows need one of: {choices}. "
            f"Name other columns with {', '.join(dict.fromkeys(flags))}"
        )


def _kind(value: Any) -> str:
    if value is None:
        return "missing"
    return "text" if isinstance(value, str) else _JSON_NAMES.get(type(value), type(value).__name__)
