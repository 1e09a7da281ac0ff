"""What every command that writes checks: where it may write, and whether a type holds the values."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from budwood.errors import InvalidArgumentError, OverwriteError
from budwood.io.atomic import atomic_folder, protect_inputs
from budwood.io.dtypes import decode, encode
from budwood.io.paths import StrPath, as_path
from budwood.lora.algebra.changes import Array
from budwood.lora.formats.containers import CONFIG_FILE

DType = Literal["f32", "f16", "bf16"]


def check_output(output: StrPath, inputs: Sequence[StrPath | None], overwrite: bool) -> Path:
    """Refuse, before any work, an output that would destroy an input or an earlier result."""
    path = as_path(output)
    sources = [as_path(source) for source in inputs if source is not None]
    # A hub snapshot's files are links, so the folder that holds the link counts as well.
    folders = [source.parent for source in sources if source.is_file()]
    protect_inputs(path, [*sources, *folders, *(folder / CONFIG_FILE for folder in folders)])
    if (
        path.exists()
        and any(folder.is_dir() and path.parent.samefile(folder) for folder in sources)
        and path.is_file()
    ):
        raise OverwriteError(f"writing {path} would change the input {path.parent}; name another output")
    if not overwrite and (path.is_file() or (path.is_dir() and any(path.iterdir()))):
        raise OverwriteError(f"{path} exists; name another output, or pass --overwrite")
    return path


def output_folder(folder: Path, marker: str, overwrite: bool) -> AbstractContextManager[Path]:
    """An `atomic_folder` that replaces only an earlier result, which the file `marker` shows it to be."""
    if overwrite and folder.is_dir() and any(folder.iterdir()) and not (folder / marker).exists():
        raise OverwriteError(f"{folder} has no {marker}, so it is not an earlier result; name another output")
    return atomic_folder(folder, overwrite=overwrite)


def stored_dtype(dtype: str | None) -> str | None:
    """The type that was asked for, as safetensors spells it."""
    if dtype is not None and dtype not in get_args(DType):
        raise InvalidArgumentError(f"cannot store {dtype!r}; choose from {', '.join(get_args(DType))}")
    return dtype and dtype.upper()


def rounded(values: Array, dtype: str, name: str) -> Array:
    """The values as they will read back from `dtype`, which must be able to hold them."""
    stored = values if dtype == "F32" else decode(encode(values, dtype), dtype)
    if not np.isfinite(stored).all():
        if np.isfinite(values).all():
            raise InvalidArgumentError(f"{name} has values too large for {dtype}; pass --dtype f32 or bf16")
        raise InvalidArgumentError(f"{name} holds NaN or infinite values; `budwood lora check` lists them")
    return stored
