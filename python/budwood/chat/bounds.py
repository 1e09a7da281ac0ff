"""Bounds on what one expression of a chat template may build. Each is checked before the work is done."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

MAX_CHARACTERS = 64 << 20
_MAX_INTEGER_BITS = 1 << 12
_MAX_WIDTH = 9999
_ITEM_CHARACTERS = 16  # what an item of a list counts for
# Filters and methods whose result grows with a number that they are given.
_PADDING = frozenset(
    {"batch", "center", "expandtabs", "format", "indent", "ljust", "rjust", "round", "slice", "to_bytes"}
    | {"tojson", "zfill"}
)
# Those that write an argument once for each line, item or match in their subject.
_REPEATING = frozenset({"expandtabs", "format", "indent", "join", "replace", "translate", "wordwrap"})
# Those that make a list of a text's pieces.
_SPLITTING = frozenset({"batch", "groupby", "list", "rsplit", "slice", "sort", "split", "splitlines"})
_WIDE_FIELD = re.compile(r"[%:][^%{}a-zA-Z]{0,8}(\d{5}|\*)")


class LimitError(Exception):
    """A template went beyond one of its limits."""


def bounded(value: Any) -> Any:
    """`value`, unless its text would be too long."""
    _require(_size(value))
    return value


def bounded_items(items: Iterable[Any]) -> Iterator[Any]:
    """The items, until together they would be too long."""
    total = 0
    for item in items:
        total += _size([item])
        _require(total)
        yield item


def check_operator(operator: str, left: Any, right: Any) -> None:
    """Refuse `left operator right` if it would be huge."""
    if isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
        if bits > _MAX_INTEGER_BITS:
            raise LimitError(f"computed a number of more than {_MAX_INTEGER_BITS:,} bits")
    elif operator == "*":
        repeated, times = (left, right) if isinstance(right, int) else (right, left)
        _require(_size(repeated) * times if isinstance(times, int) and isinstance(repeated, Sized) else 0)
    elif operator == "%":
        check_call("format", left, right if isinstance(right, tuple) else [right])
    elif isinstance(left, str) and isinstance(right, str):
        _require(len(left) + len(right))
    else:
        _require(_size([left, right]))


def check_call(name: str, subject: Any, arguments: Iterable[Any]) -> None:
    """Refuse a filter or a method if its result would be huge."""
    arguments = list(arguments)
    numbers = [abs(value) for value in arguments if isinstance(value, int)]
    is_wide = name == "format" and isinstance(subject, str) and _WIDE_FIELD.search(subject)
    if is_wide or (name in _PADDING - {"format"} and max(numbers, default=0) > _MAX_WIDTH):
        raise LimitError(f"asked `{name}` for a width of more than {_MAX_WIDTH:,}")
    if name in _SPLITTING and isinstance(subject, str):
        mark = arguments[0] if name.endswith("split") and arguments else None
        _require(_ITEM_CHARACTERS * (subject.count(mark) if isinstance(mark, str) else len(subject)))
    if name in _REPEATING and isinstance(subject, Sized):
        each = max([*map(_size, arguments), *numbers * (name != "format")], default=0)
        _require(_repeats(name, subject, arguments) * each)


def _repeats(name: str, subject: Any, arguments: list[Any]) -> int:
    if not isinstance(subject, str):
        return len(subject)
    if name == "format":
        return subject.count("{") + subject.count("%")
    mark = {"replace": arguments and arguments[0], "indent": "\n", "expandtabs": "\t"}.get(name)
    return subject.count(mark) if isinstance(mark, str) else len(subject)


def _size(value: Any) -> int:
    """About how long a value's text is. Counting stops past the limit, so shared parts cannot prolong it."""
    total, pending = 0, [value]
    while pending and total <= MAX_CHARACTERS:
        item = pending.pop()
        if isinstance(item, str | bytes):
            total += len(item)
        elif isinstance(item, list | tuple | Mapping):
            total += _ITEM_CHARACTERS * len(item)
            pending += (*item, *item.values()) if isinstance(item, Mapping) else item
    return total


def _require(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise LimitError(f"built a value of more than {MAX_CHARACTERS:,} characters")
