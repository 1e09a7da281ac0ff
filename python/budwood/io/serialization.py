"""`bw.save` and `bw.load`."""

import json
from collections.abc import Mapping
from typing import Any

from budwood.errors import DTypeError, FormatError, InvalidArgumentError
from budwood.io.atomic import write_json
from budwood.io.checkpoint import open_checkpoint
from budwood.io.paths import StrPath, as_path, excerpt
from budwood.io.safetensors.metadata import (
    HEADER_KEY,
    ModelMetadata,
    header_fields,
    parse_header_value,
    read_sidecar,
    sidecar_path,
)
from budwood.io.safetensors.nesting import STRUCTURE_KEY, flatten, unflatten
from budwood.io.safetensors.writer import check_metadata, write_tensors
from budwood.wording import some


class LoadedTensors(dict[str, Any]):
    """A file's tensors by name, or the nested checkpoint that `save` was given.

    Attributes:
        metadata: The header's strings; for PyTorch, the numbers and strings saved beside the tensors.
        model_metadata: From the header, else from the sidecar, else None.
        ignored_globals: The classes and functions that a PyTorch file names. None was imported or called.
        left_out: Tensors of a PyTorch training checkpoint that only `unwrap=False` loads.
    """

    metadata: dict[str, str]
    model_metadata: ModelMetadata | None
    ignored_globals: tuple[str, ...]
    left_out: tuple[str, ...]


def save(
    tensors: Mapping[str, Any],
    path: StrPath,
    metadata: Mapping[str, str] | ModelMetadata | None = None,
    *,
    model_metadata: ModelMetadata | None = None,
    sidecar: bool = False,
    dtypes: Mapping[str, str] | None = None,
) -> None:
    """Write tensors or NumPy arrays as safetensors: atomically, deterministically, and without a copy.

    Args:
        tensors: By name, such as a module's `state_dict()`. Tensors that share memory are each stored.
            A checkpoint may nest dicts, lists and tuples, and also hold numbers, strings and None.
        path: It may be the file that the tensors were loaded from.
        metadata: Strings for the header, or a `ModelMetadata`.
        model_metadata: A `ModelMetadata` to store as well as strings.
        sidecar: Also write the `ModelMetadata` to `NAME.safetensors.json`.
        dtypes: A safetensors dtype, such as "BF16", for each tensor that is to be stored as another.
            Floats are rounded to it; unsigned integers of its width are taken as bf16's or f8's bits.
    """
    if not isinstance(tensors, Mapping):
        example = "model.state_dict()" if hasattr(tensors, "state_dict") else '{"name": tensor}'
        raise DTypeError(f"save takes tensors by name, not a {type(tensors).__name__}: save({example}, path)")
    if isinstance(metadata, ModelMetadata):
        if model_metadata is not None:
            raise InvalidArgumentError("a ModelMetadata was given twice, as metadata and as model_metadata")
        metadata, model_metadata = None, metadata
    if not isinstance(model_metadata, ModelMetadata | None):
        raise DTypeError(f"model_metadata must be a ModelMetadata, not a {type(model_metadata).__name__}")
    if sidecar and model_metadata is None:
        raise InvalidArgumentError("a sidecar holds a ModelMetadata; pass one as model_metadata")
    tensors, structure = flatten(tensors)
    if unknown := [name for name in dtypes or () if name not in tensors]:
        raise InvalidArgumentError(f"dtypes names {unknown[0]!r}, which is not among the tensors")

    path = as_path(path)
    strings = check_metadata(metadata)
    strings.pop(STRUCTURE_KEY, None)  # another file's, in metadata that is passed on
    if structure is not None:
        strings[STRUCTURE_KEY] = structure
    if model_metadata is not None:
        strings[HEADER_KEY] = json.dumps(header_fields(model_metadata), separators=(",", ":"))
    write_tensors(path, tensors, strings, dtypes or {})
    if sidecar and model_metadata is not None:
        write_json(sidecar_path(path), model_metadata.to_dict())


def load(
    path: StrPath, map_location: object = None, *, unwrap: bool = True, weights_only: bool | None = None
) -> LoadedTensors:
    """Map the tensors of a safetensors or PyTorch file, running no code from it.

    Bytes are read when first used, and copied only for a misaligned tensor. Changes to a tensor never reach
    the file, and the mapping lasts as long as any tensor from it. `path` may also be a model's folder or a
    shard index. `unwrap` is as for `open_tensors`. `map_location` can only be the CPU, and `weights_only`
    changes nothing.
    """
    from budwood.tensors.dtypes import check_device

    check_device(map_location)
    checkpoint = open_checkpoint(path, unwrap=unwrap)
    ignored = tuple(sorted({name for file in checkpoint.files for name in file.ignored_globals}))
    if ignored and not checkpoint.entries:
        names = some(ignored, spell=excerpt)
        raise FormatError(f"{checkpoint.path} holds no tensors, only objects that need code to run: {names}")
    tensors = {name: checkpoint.tensor(name) for name in checkpoint}
    structure = checkpoint.metadata.pop(STRUCTURE_KEY, None)
    loaded = LoadedTensors(tensors if structure is None else unflatten(structure, tensors, checkpoint.path))
    loaded.metadata = checkpoint.metadata
    loaded.ignored_globals = ignored
    loaded.left_out = tuple(name for file in checkpoint.files for name in file.left_out)
    if HEADER_KEY in loaded.metadata:
        loaded.model_metadata = parse_header_value(loaded.metadata[HEADER_KEY], checkpoint.path)
    elif checkpoint.format == "safetensors":
        loaded.model_metadata = read_sidecar(checkpoint.path)
    else:
        loaded.model_metadata = None
    return loaded
