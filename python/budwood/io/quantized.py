"""Budwood's own quantised weights: the kernels' panels in a safetensors file. See docs/formats.md."""

import itertools
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from budwood.errors import FormatError, InvalidArgumentError, UnsupportedError
from budwood.io.converted import ConvertedFile
from budwood.io.layout import TensorEntry
from budwood.io.paths import excerpt
from budwood.io.reader import TensorFile
from budwood.io.safetensors.header import encode_header, plan_offsets
from budwood.io.safetensors.writer import write_tensors
from budwood.io.text import parse_json

if TYPE_CHECKING:
    from budwood._core import PackedWeight
    from budwood.tensors import Tensor

WEIGHTS_FILE = "budwood_weights.safetensors"
KEY = "budwood.quantized"  # of the metadata
VERSION = 1

_PADDING = "!padding"  # sorts before the panels, and brings them to the start of a cache line
_ALIGNMENT = 64


class _Matrix(NamedTuple):
    format: str
    outputs: int
    inputs: int
    transposed: bool  # in transformers' checkpoints


def write_quantized(
    path: Path, weights: Mapping[str, "Tensor | PackedWeight"], transposed: Collection[str]
) -> None:
    """Write int8 and int4 matrices as they lie in memory, and other tensors as f32."""
    from budwood._core import PackedWeight

    packed = {name: weight for name, weight in weights.items() if isinstance(weight, PackedWeight)}
    description = {
        "version": VERSION,
        "panel_width": next(iter(packed.values())).panel_width,
        "matrices": {name: _Matrix(w.format, *w.shape, name in transposed) for name, w in packed.items()},
    }
    metadata = {KEY: json.dumps(description, separators=(",", ":"))}
    arrays = {
        name: (w.panels() if isinstance(w, PackedWeight) else w.detach()).numpy()
        for name, w in weights.items()
    }
    entries = {
        name: TensorEntry("U8" if name in packed else "F32", a.shape, a.nbytes) for name, a in arrays.items()
    }
    for size in itertools.count():  # the padding's size is part of the header
        entries[_PADDING] = TensorEntry("U8", (size,), size)
        offsets = plan_offsets(entries)
        if (len(encode_header(entries, offsets, metadata)) + offsets[_PADDING] + size) % _ALIGNMENT == 0:
            break
    write_tensors(path, arrays | {_PADDING: np.zeros(size, np.uint8)}, metadata, {})


class QuantizedFile(ConvertedFile):
    """A safetensors file that has `KEY` in its metadata."""

    def __init__(self, file: TensorFile) -> None:
        self._file = file
        match parse_json(file.metadata[KEY], f"the metadata of {file.path}"):
            case {"version": version} if version != VERSION:
                raise UnsupportedError(
                    f"{file.path} has version {excerpt(version)}; this Budwood reads {VERSION}"
                )
            case {"version": _, "panel_width": 8 | 16 | 32 as width, "matrices": dict(matrices)}:
                self._panel_width = int(width)
                self._matrices = {name: self._checked(name, fields) for name, fields in matrices.items()}
            case _:
                raise FormatError(f"{file.path} is damaged: its metadata does not describe its weights")
        entries = {name: entry[:2] for name, entry in file.entries.items() if name != _PADDING}
        for name, (_, outputs, inputs, transposed) in self._matrices.items():
            entries[name] = "F32", (inputs, outputs) if transposed else (outputs, inputs)
        super().__init__(file.path, "budwood", entries)

    def stored(self, name: str) -> NDArray[Any]:
        """A matrix's panels, as bytes."""
        return self._file.raw(name)

    def packed(self, name: str, format: str | None = None) -> "PackedWeight | None":
        """The matrix over the file's own pages, if it was written with this CPU's panel width."""
        from budwood._core import PackedWeight

        if (matrix := self._matrices.get(name)) is None or format not in (None, matrix.format):
            return None
        try:
            return PackedWeight.from_panels(
                self._file.tensor(name), matrix[1:3], matrix.format, self._panel_width
            )
        except InvalidArgumentError:
            raise self._misfit(name) from None

    def release(self, name: str | None = None) -> None:
        """Give back the memory of the pages that have been read."""
        self._file.release(name)

    def _checked(self, name: str, fields: Any) -> _Matrix:
        entry = self._file.entries.get(name)
        match fields:
            case ["int8" | "int4", int(outputs), int(inputs), bool()] if entry and entry.dtype == "U8":
                if min(outputs, inputs) > 0 and outputs * inputs <= 2 * entry.nbytes:
                    return _Matrix(*fields)
        raise self._misfit(name)

    def _misfit(self, name: str) -> FormatError:
        return FormatError(f"{self._file.path} is damaged: {excerpt(name)} does not fit its description")

    def _convert(self, name: str) -> NDArray[Any]:
        if (weight := self.packed(name)) is None:
            return self._file.raw(name).copy()
        values: NDArray[np.float32] = weight.unpack().numpy()
        return values.T if self._matrices[name].transposed else values
