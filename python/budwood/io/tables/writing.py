"""Writing rows as a table."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from budwood.io.atomic import write_bytes

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FORMULA = re.compile(r"[=@\t\r]|[-+](?![\d.]*$)")


def write_rows(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write CSV or TSV if the name says so, and otherwise JSON Lines."""
    text = io.StringIO()
    if delimiter := _DELIMITERS.get(path.suffix.lower()):
        names = list(dict.fromkeys(name for row in rows for name in row))
        lines: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
        csv.writer(text, delimiter=delimiter).writerows(list(map(_cell, line)) for line in lines)
    else:
        text.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
    write_bytes(path, text.getvalue().encode(errors="backslashreplace"))


def _cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from running text that looks like a formula."""
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False, default=str)
    return f"'{value}" if _FORMULA.match(value) else value
