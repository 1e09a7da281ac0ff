"""A job's input, row by row. A line that is damaged is still a row, so that it can get its error."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from budwood.errors import FormatError
from budwood.io.text import open_text
from budwood.server.limits import MAX_BODY_BYTES

MAX_ROW_CHARACTERS = MAX_BODY_BYTES


class Row(NamedTuple):
    """A line that is not blank: its position among them from 0, its line number from 1, and its text."""

    position: int
    line: int
    text: str


def open_rows(path: Path) -> tuple[int, Iterator[Row]]:
    """How many rows there are, and the rows."""
    kept = None if path.is_file() else list(_read(path))  # a pipe can be read only once
    count = sum(1 for _ in (_read(path) if kept is None else kept))
    if not count:
        raise FormatError(f'{path} has no rows; write one on each line, such as {{"prompt": "Hello"}}')
    return count, _read(path) if kept is None else iter(kept)


def _read(path: Path) -> Iterator[Row]:
    with open_text(path) as file:
        assert isinstance(file, io.TextIOWrapper)
        file.reconfigure(errors="surrogateescape")  # a stray byte spoils only its own row
        position = 0
        for line, text in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(text) > MAX_ROW_CHARACTERS and not text.endswith("\n"):
                while (rest := file.readline(MAX_ROW_CHARACTERS)) and not rest.endswith("\n"):
                    pass
            else:
                text = text.strip().strip("\ufeff\x1a")  # marks that `cat` and DOS leave behind
            if position == 0 and text in ("[", "{"):
                raise FormatError(
                    f"{path} is indented JSON, not JSON Lines; put each row's object on a line of its own, "
                    "as `jq -c '.[]'` does for an array"
                )
            if text:
                yield Row(position, line, text)
                position += 1
