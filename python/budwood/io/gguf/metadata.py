"""A GGUF file's metadata, with getters that check it."""

from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np

from budwood.errors import FormatError
from budwood.io.paths import excerpt

Fields: TypeAlias = dict[str, Any]

_T = TypeVar("_T", int, float, bool, str)
_NOUNS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


class Metadata:
    """The fields whose keys start with `prefix`."""

    def __init__(self, fields: Mapping[str, Any], prefix: str = "") -> None:
        self._fields = fields
        self._prefix = prefix

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._fields

    def section(self, name: str) -> "Metadata":
        """The fields under a further prefix."""
        return Metadata(self._fields, f"{self._prefix}{name}.")

    def is_list(self, key: str) -> bool:
        """Whether a field is there, and is a list."""
        return isinstance(self._fields.get(self._prefix + key), list)

    def get(self, key: str, kind: type[_T], default: _T | None = None) -> _T:
        """One value. Without a default, the field is required."""
        value = self._value(key, default)
        if kind is float and type(value) in (int, float) and abs(value) < 1e38:
            value = float(str(np.float32(value)))  # 1e-05, as it was written, and not 9.999999747e-06
        elif type(value) is not kind or kind is float:
            raise FormatError(f"{self._prefix}{key} must be {_NOUNS[kind]}, not {excerpt(value)}")
        return kind(value)

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1) -> int:
        """A whole number within bounds."""
        if not least <= (value := self.get(key, int, default)) <= most:
            raise FormatError(f"{self._prefix}{key} must be from {least} to {most:,}, not {value}")
        return value

    def items(self, key: str, kind: type[_T], default: list[_T] | None = None) -> list[_T]:
        """A list. In GGUF, all of its items have one type."""
        values = self._value(key, default)
        if not isinstance(values, list) or (values and type(values[0]) is not kind):
            raise FormatError(f"{self._prefix}{key} must be a list, each item of which is {_NOUNS[kind]}")
        return values

    def by_layer(self, key: str, kind: type[_T], layers: int) -> list[_T]:
        """A field that holds one value for all layers, or one for each."""
        values = self.items(key, kind) if self.is_list(key) else [self.get(key, kind)] * layers
        if len(values) != layers:
            raise FormatError(f"{self._prefix}{key} has {len(values)} items for {layers} layers")
        return values

    def _value(self, key: str, default: Any) -> Any:
        if (value := self._fields.get(self._prefix + key, default)) is None:
            raise FormatError(f"its metadata lacks {self._prefix}{key}")
        return value
