"""Which of a row's columns fills each part of an example, and reading the cells."""

import json
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from budwood.chat.prompt_format import PromptFormat
from budwood.errors import FormatError
from budwood.io.tables import find_column
from budwood.io.tables.cells import is_nan, parse_cell

E = TypeVar("E")

# Each has a --PART-column.
NAMEABLE = ("text", "prompt", "completion", "messages", "system", "chosen", "rejected", "label")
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
        if isinstance(value, int | float) and part != "text":
            return json.dumps(value)
        if not isinstance(value, str):
            raise FormatError(f"{self.columns[part]!r} is {_kind(value)}; it must be text")
        return value

    def items(self, part: str) -> list[Any]:
        """A part that must be a list, which a table's cell holds as JSON."""
        value = self.get(part)
        if isinstance(value, str):
            value = parse_cell(value, f"the list in {self.columns[part]!r}")
        if not isinstance(value, list):
            raise FormatError(f"{self.columns[part]!r} is {_kind(value)}; it must be a list")
        return value


class RowParser(ABC, Generic[E]):
    """Turns rows into one objective's examples. Its `FormatError`s do not say where the row came from."""

    layouts: ClassVar[tuple[Layout, ...]]  # by precedence
    unused_hint: ClassVar[str] = (
        "Name a column with --prompt-column, --completion-column or --system-column, or in --prompt-template"
    )

    def __init__(self, named: Mapping[str, str] | None = None, format: PromptFormat | None = None) -> None:
        """`named` has the user's names for the parts whose columns are not called as usual.

        The columns that `format` remembers, or that its template names, are taken where a row has them.
        """
        format = format or PromptFormat()
        self.named = named or {}
        self.unused: dict[str, None] = {}  # the columns that rows had and no example took, in order
        self._template = template = format.template
        self._filled = template.columns if template and len(template.columns) > 1 else []
        self._preferred = dict(format.columns)
        if template:
            self._preferred["prompt"] = template.columns[0]
        self._last_match: tuple[tuple[Any, ...] | None, dict[str, str]] = (None, {})

    def __call__(self, row: Any) -> E:
        """The example in one JSON value or table row."""
        if not isinstance(row, dict | Mapping):
            raise FormatError(f"a row must be an object with named columns, not {_kind(row)}")
        row = {str(name): None if is_nan(x) else x for name, x in row.items()}
        names, columns = self._last_match
        if names != tuple(row):
            columns = self.match(row)
            self._last_match = (tuple(row), columns)
        if None in row.values():
            # Tools that merge data sets fill the other layouts' columns with nulls.
            with suppress(FormatError):
                columns = self.match(name for name in row if row[name] is not None)
        filled = {column: find_column(row, column) or column for column in self._filled}
        used = {*columns.values(), *filled.values()}
        self.unused.update((name, None) for name in row if name not in used and row[name] not in (None, ""))
        if self._template and filled:
            cells = {column: Cells(row, filled).text(column, optional=True) for column in filled}
            row[columns["prompt"]] = self._template.fill(cells)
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

    def unnamed_columns(self, cells: list[str]) -> list[str] | None:
        """The columns of a table that has no header, if its first row tells them."""
        return None

    def match(self, names: Iterable[str]) -> dict[str, str]:
        """The column for each part of the first layout that the names fit, whatever their letter case."""
        names = list(names)
        found = f"(found: {', '.join(repr(name[:40]) for name in names[:12]) or 'none'})"
        for wanted in (*self.named.values(), *self._filled):
            if find_column(names, wanted) is None:
                raise FormatError(f"there is no column {wanted!r} {found}")
        named = {part: name for part, name in self._preferred.items() if find_column(names, name)}
        named.update(self.named)

        def find(part: str) -> str | None:
            return find_column(names, named.get(part, part))

        chosen = [layout for layout in self.layouts if self.named.keys() & layout.required]
        chosen = chosen or [layout for layout in self.layouts if named.keys() & layout.required]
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
