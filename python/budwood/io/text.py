"""Text and JSON as people really save them, within limits that keep a hostile file cheap to refuse."""

import codecs
import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

import numpy as np

from budwood.errors import FormatError
from budwood.io.paths import StrPath, as_path, describe_failed_download, open_input

MAX_TEXT_CHARACTERS = 256 << 20
MAX_JSON_CHARACTERS = 100_000_000
MAX_JSON_DEPTH = 100
MAX_JSON_VALUES = 4_000_000  # twice the largest tokenizer.json; a parsed value can cost 70 bytes

_CHUNK_CHARACTERS = 1 << 20
# UTF-32 goes first, since its byte order mark starts with UTF-16's.
_CODECS = ["utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"]
_SAMPLE_BYTES = 512
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


@contextmanager
def open_text(path: StrPath, *, newline: str | None = None) -> Iterator[TextIO]:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte order mark, from a file or a pipe.

    Every kind of line end reads as a line feed; `newline=""` keeps them, as the `csv` module wants.
    """
    path = as_path(path)
    with open_input(path) as file:
        encoding, mark_length = detect_encoding(file.peek(_SAMPLE_BYTES))
        file.read(mark_length)
        with io.TextIOWrapper(file, encoding=encoding, newline=newline) as text:
            try:
                yield text
            except UnicodeDecodeError as error:
                raise _undecodable(str(path), error, _line_of(error, file, encoding)) from None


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


def read_json_object(path: StrPath, *, max_characters: int = MAX_JSON_CHARACTERS) -> dict[str, Any]:
    """The object in a JSON file, such as a config; any other value is refused."""
    value = parse_json(read_text(path, max_characters=max_characters), str(path))
    if not isinstance(value, dict):
        raise FormatError(f"{path} should hold a JSON object, in braces")
    return value


def parse_json(
    text: str | bytes, source: str, *, object_pairs_hook: Callable[[list[tuple[str, Any]]], Any] | None = None
) -> Any:
    """`json.loads` within the limits on depth and values. `source` names the text in errors."""
    try:
        if isinstance(text, bytes):
            text = text.decode(json.detect_encoding(text))
        check_structure(text, source)
        return json.loads(text.lstrip("\ufeff"), object_pairs_hook=object_pairs_hook)
    except UnicodeDecodeError as error:
        raise _undecodable(source, error, error.object.count(b"\n", 0, error.start) + 1) from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise FormatError(f"{source} is empty, and should be JSON") from None
        if advice := describe_failed_download(error.doc[:200].encode(errors="replace")):
            raise FormatError(f"{source} is {advice}") from None
        raise FormatError(f"{source} is not valid JSON: {error}") from None
    except FormatError:
        raise
    except ValueError:  # Python's limit on an integer's digits
        raise FormatError(f"{source} holds a number with thousands of digits") from None


def detect_encoding(start: bytes) -> tuple[str, int]:
    """From a file's first bytes: its codec, with an explicit byte order, and the length of its mark."""
    for codec in _CODECS:
        if start.startswith(mark := "\ufeff".encode(codec)):
            return codec, len(mark)
    # Almost any bytes decode as UTF-16, a legacy code page's too. Real UTF-16 has zeros in its line ends.
    if start.count(0, 0, _SAMPLE_BYTES) < 2:
        return "utf-8", 0
    import charset_normalizer

    match = charset_normalizer.from_bytes(start[:_SAMPLE_BYTES], cp_isolation=_CODECS).best()
    return codecs.lookup(match.encoding if match else "utf-8").name, 0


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


def _line_of(error: UnicodeDecodeError, file: io.BufferedReader, encoding: str) -> int | None:
    """The line on which decoding failed, unless the file is a pipe."""
    if not file.seekable():
        return None
    # The decoder failed within the bytes that it read last, so count the lines before them.
    remaining = file.tell() - len(error.object) + error.start
    file.seek(0)
    lines = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("replace"), translate=True)
    number = 1
    while remaining > 0 and (chunk := file.read(min(remaining, _CHUNK_CHARACTERS))):
        remaining -= len(chunk)
        number += lines.decode(chunk, final=remaining == 0).count("\n")
    return number


def _undecodable(source: str, error: UnicodeDecodeError, line: int | None) -> FormatError:
    byte = f"byte 0x{error.object[error.start]:02x}" + (f" on line {line}" if line else "")
    return FormatError(
        f"{source} is not {error.encoding.upper()} text: {byte} does not fit; save the file as UTF-8"
    )
