"""Reading a JSON object field by field, so that a field which nothing reads is refused, never ignored."""

import difflib
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from budwood.server.openai.errors import ApiError

T = TypeVar("T")

_KINDS = {str: "a string", bool: "true or false", list: "an array", dict: "an object"}
_SHOWN_CHARACTERS = 80


class Fields:
    """The fields of one object that have not been read yet. A null counts as absent, as it does to OpenAI."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise wrong(path, "a JSON object", value)
        self._left = {name: field for name, field in value.items() if field is not None}
        self._prefix = f"{path}." if path else ""
        self._known: list[str] = []

    def path(self, name: str) -> str:
        """How errors name a field of this object."""
        return self._prefix + name

    def take(self, name: str, *, required: bool = False) -> Any:
        """A field of any type, or None."""
        self._known.append(name)
        if required and name not in self._left:
            raise ApiError(f"{self.path(name)} is required", self.path(name), "missing_required_parameter")
        return self._left.pop(name, None)

    def optional(self, name: str, kind: type[T]) -> T | None:
        """A string, boolean, array or object, or None."""
        return self.required(name, kind) if name in self._left else self.take(name)

    def required(self, name: str, kind: type[T]) -> T:
        """A string, boolean, array or object."""
        value = self.take(name, required=True)
        if not isinstance(value, kind):
            raise wrong(self.path(name), _KINDS[kind], value)
        return value

    def child(self, name: str) -> "Fields":
        """The fields of an object inside this one; none if it is absent."""
        return Fields(self.optional(name, dict) or {}, self.path(name))

    def integer(self, name: str, least: int, most: float = math.inf) -> int | None:
        """A whole number within the bounds, or None."""
        value: int | None = self.take(name)
        if value is not None and not (type(value) is int and least <= value <= most):
            bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            raise wrong(self.path(name), f"a whole number {bounds}", value)
        return value

    def number(self, name: str, least: float, most: float) -> float | None:
        """A number within the bounds, or None."""
        value = self.take(name)
        return None if value is None else number(self.path(name), value, least, most)

    def unsupported(self, features: Mapping[str, tuple[str, Sequence[Any]]]) -> None:
        """Refuse fields by name. Each maps to its feature, and to the values that do not ask for it."""
        for name, (feature, harmless) in features.items():
            if (value := self.take(name)) is not None and value not in harmless:
                message = f"{self.path(name)} cannot be honoured: Budwood has no {feature}; leave it out"
                raise ApiError(message, self.path(name), "unsupported_parameter")

    def finish(self, cure: str = "leave it out") -> None:
        """Refuse whatever has not been read."""
        for name in self._left:
            name = name[:_SHOWN_CHARACTERS]
            close = difflib.get_close_matches(name, self._known, n=1, cutoff=0.8)
            hint = f"did you mean {close[0]}?" if close else cure
            raise ApiError(f"unknown field {self.path(name)!r}; {hint}", self.path(name), "unknown_parameter")


def number(path: str, value: Any, least: float, most: float) -> float:
    """`value`, which must be a number within the bounds."""
    if type(value) not in (int, float) or not least <= value <= most:
        raise wrong(path, f"a number from {least} to {most}", value)
    return float(value)


def wrong(path: str, expected: str, value: Any) -> ApiError:
    """The error for a value that is not what its field holds."""
    message = f"{path or 'a request'} must be {expected}, not {shown(value)}"
    return ApiError(message, path or None, "invalid_value")


def too_many(path: str, count: int, things: str, limit: int) -> ApiError:
    """The error for a field that exceeds one of the limits."""
    return ApiError(f"{path} has {count:,} {things}, and the limit is {limit:,}", path, "limit_exceeded")


def shown(value: Any) -> str:
    """A client's value as JSON, cut short."""
    text = json.dumps(value[:_SHOWN_CHARACTERS] if isinstance(value, str | list) else value)
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 3] + "..."
