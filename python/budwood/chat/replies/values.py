"""JSON values as models write them: also with Python's spellings, bare keys and trailing commas."""

import json
import math
import re
import sys
from collections.abc import Iterable
from typing import Any

from budwood.chat.replies.scanner import CutOffError, MalformedError, Reading, Scanner, read_whole

RAW_QUOTE = '<|"|>'  # Gemma's, between which nothing is escaped

_MAX_DEPTH = 64
_QUOTES = ('"', "'", RAW_QUOTE)
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_HEX = re.compile("[0-9a-fA-F]+")
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_BARE_KEY = re.compile(r"[^:,{}\[\]<\"'\n]*")


def parse_value(text: str) -> Any:
    """The one value that a whole text holds."""
    scanner = Scanner()
    scanner.extend(text.strip() + " ", last=True)
    try:
        value = read_whole(read_value(scanner))
    except CutOffError:
        raise MalformedError from None
    if scanner.at != scanner.length - 1:
        raise MalformedError
    return value


def read_value(scanner: Scanner, depth: int = 0, closer: str = "") -> Reading[Any]:
    """The next value. If it is an object, the mark `closer` may stand where its last brace should."""
    if depth > _MAX_DEPTH:
        raise MalformedError
    yield from scanner.space()
    if (yield from scanner.peek()) not in "{[(\"'<":
        return _scalar((yield from scanner.word(_WORD)))
    opening = yield from scanner.expect("{", "[", "(", *_QUOTES)
    if opening in _QUOTES:
        return (yield from _string(scanner, opening))
    items: list[Any] = []
    while (yield from has_item(scanner, {"{": "}", "[": "]", "(": ")"}[opening], bool(items), closer)):
        key = (yield from _key(scanner)) if opening == "{" else None
        value = yield from read_value(scanner, depth + 1)
        items.append(value if key is None else (key, value))
    return as_object(items) if opening == "{" else items


def has_item(scanner: Scanner, end: str, after_item: bool, closer: str = "") -> Reading[bool]:
    """Move to the next item of a list with commas, or else past its `end`."""
    yield from scanner.space()
    if after_item and closer and (yield from scanner.sees(closer)):
        return False
    if after_item and (yield from scanner.expect(",", end)) == end:
        return False
    yield from scanner.space()
    return not (yield from scanner.accept(end))


def as_object(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A key that comes twice must have the same value, or no one can tell which is meant."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and json.dumps(fields[key]) != json.dumps(value):
            raise MalformedError
        fields[key] = value
    return fields


def _key(scanner: Scanner) -> Reading[str]:
    if (yield from scanner.peek()) in "\"'<":
        key = yield from _string(scanner, (yield from scanner.expect(*_QUOTES)))
    else:
        key = (yield from scanner.word(_BARE_KEY)).rstrip()
    yield from scanner.expect(":")
    return key


def _scalar(word: str) -> Any:
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    if not _NUMBER.fullmatch(word) or not math.isfinite(float(word)):
        raise MalformedError
    return json.loads(word)


def _string(scanner: Scanner, quote: str) -> Reading[str]:
    pieces: list[str] = []
    marks = (quote,) if quote == RAW_QUOTE else (quote, "\\")
    while (mark := (yield from scanner.until(marks, pieces.append))) != quote:
        if not mark:
            raise CutOffError
        pieces.append((yield from _escape(scanner)))
    try:  # joins pairs of surrogates
        return "".join(pieces).encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        raise MalformedError from None


def _escape(scanner: Scanner) -> Reading[str]:
    """What a backslash and the next characters mean. As in Python, an unknown escape stands for itself."""
    letter = yield from _characters(scanner, 1)
    if letter not in _HEX_DIGITS:
        return _ESCAPES.get(letter, "\\" + letter)
    digits = yield from _characters(scanner, _HEX_DIGITS[letter])
    if not _HEX.fullmatch(digits) or int(digits, 16) > sys.maxunicode:
        raise MalformedError
    return chr(int(digits, 16))


def _characters(scanner: Scanner, count: int) -> Reading[str]:
    for _ in range(count):
        if not (yield from scanner.peek()):
            raise CutOffError
        scanner.at += 1
    return scanner.since(scanner.at - count)
