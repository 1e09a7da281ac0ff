"""Writing safetensors a piece at a time, so that neither a model nor a tensor is ever copied whole."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from budwood.errors import DTypeError, InvalidArgumentError, ShapeError, StateError
from budwood.io.atomic import atomic_file
from budwood.io.dtypes import BY_NAME, ELEMENTS, decode, encode, is_float, storage_type
from budwood.io.layout import MAX_AXES, TensorEntry
from budwood.io.paths import StrPath, as_path, open_input
from budwood.io.safetensors.header import METADATA_KEY, encode_header, plan_offsets, read_header

if TYPE_CHECKING:
    from budwood.tensors import Tensor

Savable: TypeAlias = "Tensor | NDArray[Any] | np.generic"
# A TensorEntry, or just its dtype and shape.
Planned: TypeAlias = TensorEntry | tuple[str, Sequence[int]]

_PIECE_ELEMENTS = 1 << 18  # a piece and the temporaries of its conversion stay within a few megabytes


class TensorWriter:
    """Fills in the tensors promised to `stream_tensors`, in any order."""

    def __init__(self, file: BinaryIO, entries: dict[str, TensorEntry], metadata: Mapping[str, str]) -> None:
        self._file = file
        self._entries = entries
        self._offsets = plan_offsets(entries)
        self._written = dict.fromkeys(entries, 0)
        self._data_start = self._position = file.write(encode_header(entries, self._offsets, metadata))

    def write(self, name: str, value: Savable) -> None:
        """Write a whole tensor, or its next rows.

        Floats are rounded to the promised dtype. Unsigned integers of the same width are taken as the
        bits of bf16 or f8, which is how `TensorFile.raw` gives them.
        """
        if name not in self._entries:
            raise InvalidArgumentError(f"tensor {name!r} is not among those promised to stream_tensors")
        dtype, shape, nbytes = self._entries[name]
        array, source = stored_view(name, value)
        storage = storage_type(dtype, f"tensor {name!r}")
        verbatim = source == dtype or source == BY_NAME[storage.name]
        if not verbatim and not (is_float(source) and is_float(dtype)):
            raise DTypeError(f"cannot store tensor {name!r} of {source} as {dtype}; cast it first")
        if array.ndim != len(shape) or array.shape[1:] != shape[1:]:
            raise ShapeError(f"tensor {name!r} was promised as {list(shape)}, but is {list(array.shape)}")
        if self._written[name] + array.size * storage.itemsize > nbytes:
            raise ShapeError(f"tensor {name!r} was promised as {list(shape)}, and has been given more rows")

        position = self._data_start + self._offsets[name] + self._written[name]
        if position != self._position:  # writing in order needs no seeking, so it works on a pipe
            self._position = self._file.seek(position)
        for piece in _pieces(array):
            if not verbatim:
                piece = encode(piece if piece.dtype.kind == "f" else decode(piece, source), dtype)
            count = self._file.write(np.ascontiguousarray(piece, storage).data)
            self._position += count
            self._written[name] += count

    def _unfinished(self) -> list[str]:
        return [name for name, entry in self._entries.items() if self._written[name] < entry.nbytes]


@contextmanager
def stream_tensors(
    path: StrPath, entries: Mapping[str, Planned], metadata: Mapping[str, str] | None = None
) -> Iterator[TensorWriter]:
    """Write a safetensors file that may be larger than memory.

    `entries` promises each tensor's dtype and shape, as `("BF16", (4096, 4096))` or a `TensorEntry`. The
    file appears when the block ends with all of them written, and has the bytes that `save` would give.
    """
    checked = {name: _check_entry(name, entry[0], entry[1]) for name, entry in entries.items()}
    metadata = check_metadata(metadata)
    with atomic_file(path) as file:
        writer = TensorWriter(file, checked, metadata)
        yield writer
        if unfinished := writer._unfinished():
            raise StateError(
                f"{path} was not saved: {len(unfinished)} of its tensors were not written in full, "
                f"among them {unfinished[0]!r}"
            )


def write_tensors(
    path: StrPath, tensors: Mapping[str, Savable], metadata: Mapping[str, str], dtypes: Mapping[str, str]
) -> None:
    """Write tensors that are all at hand, each as its own dtype unless `dtypes` names another."""
    entries = {}
    for name, value in tensors.items():
        array, dtype = stored_view(name, value)
        entries[name] = _check_entry(name, dtypes.get(name, dtype), array.shape)
    with stream_tensors(path, entries, metadata) as writer:
        for name in plan_offsets(entries):
            writer.write(name, tensors[name])


def replace_metadata(source: StrPath, path: StrPath, metadata: Mapping[str, str]) -> None:
    """Copy a safetensors file with other metadata. The data is kept byte for byte, and so is its hash."""
    source = as_path(source)
    with open_input(source) as original:
        layout = read_header(original, source.stat().st_size)
        offsets = {name: offset - layout.data_start for name, offset in layout.offsets.items()}
        with atomic_file(path) as file:
            file.write(encode_header(layout.entries, offsets, check_metadata(metadata)))
            while piece := original.read(1 << 20):
                file.write(piece)


def check_metadata(metadata: Mapping[str, str] | None) -> dict[str, str]:
    """A copy of metadata that safetensors can hold: strings, by string."""
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise DTypeError(f"metadata must map strings to strings, and is a {type(metadata).__name__}")
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise DTypeError(
                f"metadata must map strings to strings, but {key!r} maps to {type(value).__name__}; "
                "convert with str() or json.dumps()"
            )
    return dict(metadata)


def stored_view(name: str, value: Savable) -> tuple[NDArray[Any], str]:
    """A view of a tensor's or an array's elements (bf16 and f8 as unsigned integers), and their dtype."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        dtype = BY_NAME.get(array.dtype.name, array.dtype.name)
        storage = storage_type(dtype, f"tensor {name!r}")
        # Only ml_dtypes' arrays differ from their storage in name; others may in byte order.
        return (array if storage.name == array.dtype.name else array.view(storage)), dtype

    from budwood.tensors import Tensor
    from budwood.tensors.interop import raw_array

    if not isinstance(value, Tensor):
        kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
        hint = "flatten the names" if isinstance(value, Mapping) else "convert it, or put it in the metadata"
        raise DTypeError(f"{name!r} is a {kind}, not a Budwood tensor or a NumPy array; {hint}")
    return raw_array(value), BY_NAME[value.dtype.name]


def _check_entry(name: str, dtype: str, shape: Sequence[int]) -> TensorEntry:
    if not isinstance(name, str) or name == METADATA_KEY:
        raise InvalidArgumentError(f"a tensor's name must be a string other than {METADATA_KEY}: {name!r}")
    storage_type(dtype, f"tensor {name!r}")
    sizes = tuple(map(operator.index, shape))
    if len(sizes) > MAX_AXES or min(sizes, default=0) < 0:
        raise ShapeError(f"tensor {name!r} needs at most {MAX_AXES} sizes, none negative: {list(sizes)}")
    return TensorEntry(dtype, sizes, math.prod(sizes) * ELEMENTS[dtype].bits // 8)


def _pieces(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Views of bounded size that cover an array of any strides in row-major order."""
    if array.size <= _PIECE_ELEMENTS:
        if array.size:
            yield array
    elif rows := _PIECE_ELEMENTS // (array.size // len(array)):
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
    else:
        for row in array:
            yield from _pieces(row)
