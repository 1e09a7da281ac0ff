"""Text and JSON as people really save them, within limits that keep a hostile file cheap to refuse."""

import codecs
import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from budwood.errors import FormatError
from budwood.io.paths import StrPath, as_path, describe_failed_download, open_input

MAX_TEXT_CHARACTERS = 256 << 20
MAX_JSON_CHARACTERS = 100_000_000
MAX_JSON_DEPTH = 100
MAX_JSON_VALUES = 4_000_000  # twice the largest tokenizer.json; a parsed value can cost 70 bytes

_CHUNK_CHARACTERS = 1 << 20
_ENCODINGS = (
    "utf-8",
    "utf-32-le",
    "utf-32-be",
    "utf-16-le",
    "utf-16-be",
)  # UTF-32's mark starts with UTF-16's
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


@contextmanager
def open_text(path: StrPath, *, newline: str | None = None) -> Iterator[TextIO]:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte order mark, from a file or a pipe.

    Every kind of line end reads as a line feed; `newline=""` keeps them, as the `csv` module wants.
    """
    path = as_path(path)
    with open_input(path) as file:
        encoding, mark_length = detect_encoding(file.peek(512))
        file.read(mark_length)
        with io.TextIOWrapper(file, encoding=encoding, newline=newline) as text:
            try:
                yield text
            except UnicodeDecodeError as error:
                raise _undecodable(path, file, encoding, error) from None


def read_text(path: StrPath, *, max_characters: int = MAX_TEXT_CHARACTERS) -> str:
    """A whole file, read as by `open_text`."""
    chunks, length = [], 0
    with open_text(path) as text:
        while chunk := text.read(_CHUNK_CHARACTERS):
            length += len(chunk)
            if length > max_characters:
                raise FormatError(f"{path} is too long: the limit is {max_characters:,} characters")
            chunks.append(chunk)
    return "".join(chunks)


def read_lines(path: StrPath, *, max_characters: int = MAX_JSON_CHARACTERS) -> Iterator[tuple[int, str]]:
    """Each line's number, from 1, and its text without the line end. The limit is for one line."""
    with open_text(path) as text:
        for number, line in enumerate(iter(lambda: text.readline(max_characters + 1), ""), 1):
            line = line.removesuffix("\n")
            if len(line) > max_characters:
                raise FormatError(f"{path}, line {number} is longer than {max_characters:,} characters")
            yield number, line.removeprefix("\ufeff")  # `cat` leaves each file's mark behind


def read_json(path: StrPath, *, max_characters: int = MAX_JSON_CHARACTERS) -> Any:
    """The value in a JSON file."""
    return parse_json(read_text(path, max_characters=max_characters), str(path))


def read_json_object(path: StrPath, *, max_characters: int = MAX_JSON_CHARACTERS) -> dict[str, Any]:
    """The object in a JSON file, such as a config; any other value is refused."""
    value = read_json(path, max_characters=max_characters)
    if not isinstance(value, dict):
        raise FormatError(f"{path} should hold a JSON object, in braces")
    return value


def parse_json(
    text: str, source: str, *, object_pairs_hook: Callable[[list[tuple[str, Any]]], Any] | None = None
) -> Any:
    """`json.loads` within the limits on depth and values. `source` names the text in errors."""
    check_structure(text, source)
    try:
        return json.loads(text.lstrip("\ufeff"), object_pairs_hook=object_pairs_hook)
    except json.JSONDecodeError as error:
        if not text.strip():
            raise FormatError(f"{source} is empty, and should be JSON") from None
        if advice := describe_failed_download(text[:200].encode(errors="replace")):
            raise FormatError(f"{source} is {advice}") from None
        line = f"line {error.lineno}, " if "\n" in text.rstrip() else ""
        place = f"{line}column {error.colno}"
        raise FormatError(f"{source} is not valid JSON: {describe_json_error(error)} at {place}") from None
    except FormatError:
        raise
    except ValueError:  # Python's limit on an integer's digits
        raise FormatError(f"{source} holds a number with thousands of digits") from None


def describe_json_error(error: json.JSONDecodeError) -> str:
    """What is wrong, naming the usual slips of a hand or a chat window."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 5]
    if rest.startswith(("//", "/*", "#")):
        return "remove the comment"
    if rest.startswith("```"):
        return "remove the Markdown fence"
    if rest.startswith(("'", "\u201c")):
        return "use straight double quotes"
    if rest.startswith(("True", "False", "None")):
        return "write true, false or null"
    if (before.endswith(",") and rest.startswith(("]", "}"))) or "trailing comma" in error.msg:
        return "remove the trailing comma"
    return error.msg.removesuffix(" at").lower()


def detect_encoding(start: bytes) -> tuple[str, int]:
    """From a file's first bytes: its codec, with an explicit byte order, and the length of its mark."""
    for encoding in _ENCODINGS:
        if start.startswith(mark := "\ufeff".encode(encoding)):
            return encoding, len(mark)
    # With no mark, the wide encodings show in the zero bytes of their ASCII characters.
    start = start[:512]
    if len(start) >= 4 and any(start):
        for top_byte, encoding in ((3, "utf-32-le"), (0, "utf-32-be")):
            if not any(start[top_byte::4]) and max(start[top_byte ^ 1 :: 4]) <= 0x10:
                return encoding, 0
    for high, low, encoding in (
        (start[1::2], start[::2], "utf-16-le"),
        (start[::2], start[1::2], "utf-16-be"),
    ):
        starts_as_ascii = high[:2] == b"\0\0" and all(low[:2])
        if starts_as_ascii or high.count(0) > max(1, len(start) // 16, 4 * low.count(0)):
            return encoding, 0
    return "utf-8", 0


def check_structure(text: str, source: str) -> None:
    """Measure nesting and count values before the parser spends stack and memory on them."""
    if len(text) <= MAX_JSON_VALUES and text.count("[") + text.count("{") <= MAX_JSON_DEPTH:
        return
    unescaped = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    depth, values, in_string = 0, 0, False
    for start in range(0, len(marks), _CHUNK_CHARACTERS):
        chunk = marks[start : start + _CHUNK_CHARACTERS]
        quoted = np.logical_xor.accumulate(chunk == ord('"')) ^ in_string
        in_string = bool(quoted[-1])
        chunk = chunk[~quoted]
        opens = (chunk == ord("[")) | (chunk == ord("{"))
        closes = (chunk == ord("]")) | (chunk == ord("}"))
        steps = opens.view(np.int8) - closes.view(np.int8)
        if depth + steps.cumsum().max(initial=0) > MAX_JSON_DEPTH:
            raise FormatError(f"{source} nests deeper than {MAX_JSON_DEPTH} levels")
        depth += int(steps.sum())
        values += int(np.count_nonzero(opens | (chunk == ord(","))))
        if values > MAX_JSON_VALUES:
            raise FormatError(f"{source} holds more than {MAX_JSON_VALUES:,} values")


def _undecodable(
    path: Path, file: io.BufferedReader, encoding: str, error: UnicodeDecodeError
) -> FormatError:
    place = ""
    if file.seekable():
        # The decoder failed within the bytes that it read last, so count the lines before them.
        remaining = file.tell() - len(error.object) + error.start
        file.seek(0)
        lines = io.IncrementalNewlineDecoder(
            codecs.getincrementaldecoder(encoding)("replace"), translate=True
        )
        number = 1
        while remaining > 0 and (chunk := file.read(min(remaining, _CHUNK_CHARACTERS))):
            remaining -= len(chunk)
            number += lines.decode(chunk, final=remaining == 0).count("\n")
        place = f" on line {number}"
    return FormatError(
        f"{path} is not {encoding.upper()} text: byte 0x{error.object[error.start]:02x}{place} does not fit; "
        "save the file as UTF-8"
    )
