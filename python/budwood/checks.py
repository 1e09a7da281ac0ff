"""Checks of settings and token ids. Each returns the value as a plain Python type."""

import math
import numbers
import operator
import reprlib
from collections.abc import Iterable
from typing import Any, TypeVar

from budwood.errors import DTypeError, InvalidArgumentError, OutOfRangeError

_Settings = TypeVar("_Settings")
_Choice = TypeVar("_Choice")


def refusal(name: str, expected: str, value: object) -> InvalidArgumentError:
    """The error for a setting whose value cannot work."""
    return InvalidArgumentError(f"{name} must be {expected}, not {reprlib.repr(value)}")


def whole_number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> int:
    """An integer within the bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise refusal(name, f"a whole number{_bounds(least, most)}", value)
    return int(value)


def real_number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    """A number within the bounds, and finite in f32."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not max(least, -3e38) <= value <= min(most, 3e38):
        raise refusal(name, f"a finite number{_bounds(least, most)}", value)
    return float(value)


def one_of(name: str, value: _Choice, choices: Iterable[object]) -> _Choice:
    """One of a few names."""
    listed = list(choices)
    if not isinstance(value, str | None) or value not in listed:
        *others, last = map(repr, listed)
        raise refusal(name, f"{', '.join(others)} or {last}" if others else last, value)
    return value


def flag(name: str, value: Any) -> bool:
    """True or false, and false if it is unset."""
    if value not in (None, True, False):
        raise refusal(name, "True or False", value)
    return bool(value)


def instance_or_default(name: str, value: object, kind: type[_Settings]) -> _Settings:
    """An object of this class, and its default one if it is unset."""
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise refusal(name, f"a {kind.__name__}", value)
    return value


def token_ids(name: str, ids: Any, vocab_size: int) -> list[int]:
    """Integers below `vocab_size`, from a list, an array or a tensor."""
    try:
        tokens = list(map(operator.index, ids.tolist() if hasattr(ids, "tolist") else ids))
    except TypeError:
        raise DTypeError(
            f"{name} must be a flat list of integer token ids, not {reprlib.repr(ids)}"
        ) from None
    if tokens and (min(tokens) < 0 or max(tokens) >= vocab_size):
        stray = next(token for token in tokens if not 0 <= token < vocab_size)
        raise OutOfRangeError(
            f"token id {stray} in {name} is out of range: the vocabulary has {vocab_size} tokens, "
            f"0 to {vocab_size - 1}"
        )
    return tokens


def _bounds(least: float, most: float) -> str:
    if most < math.inf:
        return f" from {least} to {most}"
    return f" of at least {least}" if least > -math.inf else ""
