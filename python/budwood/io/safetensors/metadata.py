"""A model's dimensions, kept in a safetensors header or in the sidecar of the rusty-gradients crate."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from budwood.checks import real_number, whole_number
from budwood.errors import FormatError, InvalidArgumentError, UnsupportedError
from budwood.io.paths import excerpt
from budwood.io.text import parse_json, read_json_object

HEADER_KEY = "budwood.model"
_VERSION = 1
_SIZES = ("vocab_size", "embedding_dim", "num_layers", "num_heads", "block_size")
_MAX_SIDECAR_CHARACTERS = 1 << 20


@dataclasses.dataclass(frozen=True)
class ModelMetadata:
    """What it takes to rebuild a model around its saved weights. `block_size` is the context length."""

    model_type: str
    vocab_size: int
    embedding_dim: int
    num_layers: int
    num_heads: int
    block_size: int
    dropout: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.model_type, str):
            raise InvalidArgumentError(f"model_type must be a string, not {excerpt(self.model_type)}")
        for name in _SIZES:
            size = getattr(self, name)
            if isinstance(size, float) and size.is_integer():  # JSON does not tell 65.0 from 65
                size = int(size)
            object.__setattr__(self, name, whole_number(name, size, 0, 2**63 - 1))
        object.__setattr__(self, "dropout", real_number("dropout", self.dropout, 0, 1))

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. Other keys are ignored."""
        if missing := [name for name in ("model_type", *_SIZES) if name not in fields]:
            raise InvalidArgumentError(f"the model's metadata lacks {', '.join(missing)}")
        return cls(
            **{field.name: fields[field.name] for field in dataclasses.fields(cls) if field.name in fields}
        )

    def to_dict(self) -> dict[str, Any]:
        """The fields by name, as the sidecar holds them."""
        return dataclasses.asdict(self)


def header_fields(model: ModelMetadata) -> dict[str, Any]:
    """The JSON object that a header keeps under `HEADER_KEY`."""
    return {"version": _VERSION, **model.to_dict()}


def parse_header_value(text: str, path: Path) -> ModelMetadata:
    """The metadata that the file at `path` keeps under `HEADER_KEY`."""
    source = f"{path}: the metadata {HEADER_KEY!r}"
    fields = parse_json(text, source)
    if not isinstance(fields, dict):
        raise FormatError(f"{source} is not a JSON object")
    if fields.get("version") != _VERSION:
        version = excerpt(fields.get("version"))
        raise UnsupportedError(f"{source} has version {version}, not {_VERSION}; upgrade Budwood")
    return _from_stored(fields, source)


def sidecar_path(path: Path) -> Path:
    """`NAME.safetensors.json`, whatever the file's own extension."""
    return path.with_suffix(".safetensors.json")


def read_sidecar(path: Path) -> ModelMetadata | None:
    """The metadata beside the file at `path`, if there is any."""
    sidecar = sidecar_path(path)
    if not sidecar.is_file():
        return None
    fields = read_json_object(sidecar, max_characters=_MAX_SIDECAR_CHARACTERS)
    if not any(name in fields for name in _SIZES):
        return None  # model managers keep their own notes under the same name
    return _from_stored(fields, str(sidecar))


def _from_stored(fields: dict[str, Any], source: str) -> ModelMetadata:
    try:
        return ModelMetadata.from_dict(fields)
    except InvalidArgumentError as error:
        raise FormatError(f"{source}: {error}") from None
