"""Where each row of a JSON or text file lies, so that any one can be read again alone."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, TextIO

from budwood.errors import FormatError
from budwood.io.text import MAX_JSON_VALUES, check_structure

MAX_ROW_CHARACTERS = 1 << 26

_CHUNK_CHARACTERS = 1 << 20
_MARKS = "\ufeff\x1a"  # what `cat` and DOS leave behind
_TOO_LONG = f"this row is longer than {MAX_ROW_CHARACTERS:,} characters; split it into several"
# What `json` reads or a person writes, but ijson refuses. ijson only finds where rows end, so hiding these
# from it does no harm inside a string either.
_LAX_VALUES = re.compile(r"NaN|Infinity|\d{9,}|(?<=\\u)[dD]")
_LAX_FILLER = re.compile(r"\ufeff|,(?=\s*])")


class RowError(FormatError):
    """A fault at a line of a file that the catcher will name."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


class Position(NamedTuple):
    """A place in a file."""

    line: int  # from 1
    offset: int  # in bytes


class Cursor:
    """Reads decoded text with its line ends, and keeps count of the lines and bytes behind it."""

    def __init__(self, text: TextIO, offset: int) -> None:
        self._text = text
        self.position = Position(1, offset)

    def lines(self) -> Iterator[str]:
        """The remaining lines. `position` is that after the one just yielded."""
        while line := self._text.readline(MAX_ROW_CHARACTERS):
            if len(line) == MAX_ROW_CHARACTERS:
                raise RowError(self.position.line, _TOO_LONG)
            self.position = Position(self.position.line + 1, self.position.offset + self._size(line))
            yield line

    def pieces(self, end: str) -> Iterator[str]:
        """The remaining text, cut after each `end`. It is for the caller to `advance` over it."""
        rest = ""
        while chunk := self._text.read(_CHUNK_CHARACTERS):
            *pieces, rest = (rest + chunk).split(end)
            yield from (piece + end for piece in pieces)
            if len(rest) > MAX_ROW_CHARACTERS:
                raise RowError(self.position.line, _TOO_LONG)
        yield rest

    def advance(self, text: str) -> None:
        """Move `position` past text that came from `pieces`."""
        self.position = Position(
            self.position.line + count_lines(text), self.position.offset + self._size(text)
        )

    def _size(self, text: str) -> int:
        return len(text.encode(self._text.encoding, self._text.errors or "strict"))


class Format(Protocol):
    """One way to write rows in a file."""

    @property
    def name(self) -> str:
        """What `Table.format` calls it."""

    def scan(self, cursor: Cursor) -> Iterator[Position]:
        """Where each row starts. It ends where the cursor stands when that is yielded."""

    def parse(self, text: str) -> Any:
        """The value of the row whose text this is. A `RowError` counts lines from the row's first, as 0."""


class JsonLines:
    """A JSON object on each line."""

    name = "jsonl"

    def scan(self, cursor: Cursor) -> Iterator[Position]:
        """Where each row starts."""
        start = cursor.position
        for line in cursor.lines():
            if not _is_blank(line):
                yield start
            start = cursor.position

    def parse(self, text: str) -> Any:
        """The value of the row whose text this is."""
        check_structure(text, "this row")
        try:
            return json.loads(text.strip().strip(_MARKS))
        except json.JSONDecodeError as error:
            raise RowError(count_lines(text[: error.pos]), f"this is not valid JSON: {error.msg}") from None
        except ValueError:  # Python's limit on an integer's digits
            raise FormatError("a number is too long") from None


class JsonArray(JsonLines):
    """An array of objects, or objects that each span several lines."""

    name = "json"

    def scan(self, cursor: Cursor) -> Iterator[Position]:
        """Where each row starts. ijson gives no positions, so it is fed up to one closing brace at a time."""
        import ijson

        events = ijson.sendable_list()
        parser = ijson.basic_parse_coro(events, multiple_values=True)
        held: list[str] = []  # the text since the last row
        line, length, depth = 1, 0, 0
        try:
            for piece in cursor.pieces("}"):
                held.append(piece)
                length += len(piece)
                if length > MAX_ROW_CHARACTERS:
                    raise FormatError(_TOO_LONG)
                if length // MAX_JSON_VALUES > (length - len(piece)) // MAX_JSON_VALUES:
                    check_structure("".join(held), "this row")  # before a huge row becomes events
                strict = _LAX_FILLER.sub("", _LAX_VALUES.sub("1111", piece)).encode(errors="replace")
                for part in strict.splitlines(keepends=True):
                    parser.send(part)
                    for event, _ in events:
                        depth += (event == "start_map") - (event == "end_map")
                        if not depth and not event.endswith(("_array", "_map")):
                            raise FormatError(f"a row must be an object with named columns, not a {event}")
                    events.clear()
                    line += part.endswith((b"\n", b"\r"))
                if not depth and piece.endswith("}"):
                    gap, brace, rest = "".join(held).partition("{")
                    cursor.advance(gap)
                    start = cursor.position
                    cursor.advance(brace + rest)
                    yield start
                    held, length = [], 0
            parser.close()
        except ijson.JSONError as error:
            raise RowError(line, f"this is not valid JSON: {str(error).splitlines()[0]}") from None
        except FormatError as error:
            raise RowError(line, str(error)) from None


class PlainText(NamedTuple):
    """A row in each line, or in each paragraph. Its one column is `text`."""

    paragraphs: bool
    name: str = "text"

    def scan(self, cursor: Cursor) -> Iterator[Position]:
        """Where each row starts. A paragraph takes the blank line after it along."""
        start, is_open = cursor.position, False
        for line in itertools.chain(cursor.lines(), [""]):
            blank = _is_blank(line)
            is_open |= not blank
            if cursor.position.offset - start.offset > 4 * MAX_ROW_CHARACTERS:
                raise RowError(start.line, _TOO_LONG)
            if blank or not self.paragraphs:
                if is_open:
                    yield start
                start, is_open = cursor.position, False

    def parse(self, text: str) -> Any:
        """The value of the row whose text this is."""
        return {"text": unix_lines(text).lstrip("\ufeff").rstrip()}


def unix_lines(text: str) -> str:
    """The text with a line feed for each kind of line end."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def count_lines(text: str) -> int:
    """How many line ends the text has."""
    return unix_lines(text).count("\n")


def _is_blank(line: str) -> bool:
    return not line.strip().strip(_MARKS).strip()
