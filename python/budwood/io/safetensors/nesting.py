"""A nested checkpoint in safetensors: its tensors under dotted names, and the rest as JSON in the header.

The header holds {"version": 1, "value": node}. A node is null, a bool, a number, a string, a list of nodes,
{"tuple": [nodes]}, {"dict": [[key, node], ...]}, {"tensor": name} or {"array": name}.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from budwood.errors import DTypeError, FormatError, InvalidArgumentError, UnsupportedError
from budwood.io.safetensors.header import METADATA_KEY
from budwood.io.safetensors.writer import Savable

if TYPE_CHECKING:
    from budwood.tensors import Tensor

STRUCTURE_KEY = "budwood.structure"

_VERSION = 1
_MAX_DEPTH = 50


def flatten(root: Mapping[Any, Any]) -> tuple[Mapping[str, Savable], str | None]:
    """The tensors by name, and the header's value, which is None if `root` is just that."""
    if all(isinstance(value, np.ndarray | np.generic) for value in root.values()):
        return root, None  # without loading the core
    from budwood.tensors import Tensor

    if all(isinstance(value, Tensor | np.ndarray | np.generic) for value in root.values()):
        return root, None
    tensors: dict[str, Savable] = {}

    def node(value: Any, path: tuple[Any, ...]) -> Any:
        name = ".".join(map(str, path))
        if len(path) > _MAX_DEPTH:
            raise InvalidArgumentError(f"{path[0]!r} contains itself, or nests over {_MAX_DEPTH} levels deep")
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, bool | int | float | str | None):
            return value
        if isinstance(value, Tensor | np.ndarray):
            while name in tensors or name == METADATA_KEY:
                name += "_"
            tensors[name] = value
            return {"tensor" if isinstance(value, Tensor) else "array": name}
        if isinstance(value, Mapping):
            if odd := [key for key in value if not isinstance(key, str | int)]:
                raise DTypeError(f"a checkpoint's keys are strings or integers, not {odd[0]!r}")
            return {"dict": [[key, node(item, (*path, key))] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            items = [node(item, (*path, index)) for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
        hint = "save its state_dict()" if hasattr(value, "state_dict") else "convert it to one of them"
        raise DTypeError(
            f"{name!r} is a {kind}, but a checkpoint holds Budwood tensors, NumPy arrays, numbers, strings, "
            f"None, lists, tuples and dicts; {hint}"
        )

    return tensors, json.dumps({"version": _VERSION, "value": node(root, ())}, separators=(",", ":"))


def unflatten(structure: str, tensors: Mapping[str, "Tensor"], path: Path) -> dict[Any, Any]:
    """The inverse of `flatten`."""

    def value(node: Any) -> Any:
        match node:
            case list():
                return [value(item) for item in node]
            case {"tuple": list(items)}:
                return tuple(value(item) for item in items)
            case {"dict": list(pairs)}:
                return {key: value(item) for key, item in pairs}
            case {"tensor": str(name)}:
                return tensors[name]
            case {"array": str(name)}:
                return tensors[name].numpy()
            case dict():
                raise ValueError("an unknown kind of value")
        return node

    try:
        header = json.loads(structure)
        version = header["version"]
        if version == _VERSION:
            return dict(value(header["value"]).items())
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FormatError(
            f"{path} has a damaged {STRUCTURE_KEY} ({error!r:.80}); budwood.io.open_tensors still "
            "reads its tensors"
        ) from None
    raise UnsupportedError(f"{path} is a nested checkpoint of version {version!r:.20}; upgrade Budwood")
