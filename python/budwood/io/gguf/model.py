"""A GGUF model, in one file or split, with its tensors under transformers' names."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from budwood.errors import FormatError, NotFoundError, UnsupportedError
from budwood.io.converted import ConvertedFile
from budwood.io.gguf.architectures import ARCHITECTURES
from budwood.io.gguf.architectures.base import DRAFT_LAYERS, EXPERT, Architecture, Stored
from budwood.io.gguf.metadata import Fields, Metadata
from budwood.io.gguf.reader import GGUFFile, dequantize, part_names
from budwood.io.paths import excerpt, naming

if TYPE_CHECKING:
    from budwood._core import PackedWeight

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
_FLOATS = ("F32", "F16", "BF16")
_MAX_EXPERT_MATRICES = 3 << 16  # each becomes an entry, and may cost the file only a few bytes
# How the kernels hold each type. All of these keep its codes.
_FORMATS = {
    "Q8_0": "scaled8",
    "Q6_K": "scaled6",
    **dict.fromkeys(("Q5_0", "Q5_1", "Q5_K"), "scaled5"),
    **dict.fromkeys(("Q4_1", "Q4_K"), "int4"),
    "Q4_0": "scaled4",
    **dict.fromkeys(("IQ4_NL", "IQ4_XS"), "table4"),
    "Q3_K": "scaled3",
    "Q2_K": "scaled2",
}


def model_config(architecture: Architecture, fields: Mapping[str, Any], stored: Stored) -> Fields:
    """The config.json for a file's metadata and tensors, but for its special tokens."""
    if len(stored.shapes.get(EMBEDDING, ())) != 2:
        raise FormatError(f"it has no matrix {EMBEDDING}")
    config = architecture.config(Metadata(fields).section(architecture.name), stored)
    return config | {
        "vocab_size": stored.shapes[EMBEDDING][0],
        "tie_word_embeddings": HEAD not in stored.shapes,
    }


class GGUFModel(ConvertedFile):
    """Opened by the path of any of its parts.

    Attributes:
        parts: Each file, in order. The first has the metadata.
        architecture: What the metadata names.
        config: What config.json would hold.
    """

    def __init__(self, path: Path) -> None:
        self.parts = _open_parts(path)
        self._owners = {name: part for part in self.parts for name in part.entries}
        with naming(path):
            metadata = Metadata(self.parts[0].fields)
            self._check_parts(metadata)
            self.architecture = _architecture(metadata)
            self._draft_layers = metadata.section(self.architecture.name).get(DRAFT_LAYERS, int, 0)
            shapes = {name: part.entries[name].shape for name, part in self._owners.items()}
            if sum(shape[0] for shape in shapes.values() if len(shape) == 3) > _MAX_EXPERT_MATRICES:
                raise FormatError(f"its experts have more than {_MAX_EXPERT_MATRICES:,} matrices")
            rope = {
                name: part.float32(name) for name, part in self._owners.items() if name.startswith("rope_")
            }
            self.config = model_config(self.architecture, self.parts[0].fields, Stored(shapes, rope))
            self._sources = dict(item for name in shapes if name not in rope for item in self._place(name))
            super().__init__(path, "gguf", {name: self._describe(name) for name in self._sources})

    def release(self, name: str | None = None) -> None:
        """Give back the memory of the pages that have been read."""
        for part in self.parts:
            part.release()

    def stored(self, name: str) -> NDArray[Any]:
        """The file's own elements, in its own order."""
        source, expert = self._sources[name]
        elements: NDArray[Any] = self._owners[source].raw(source)[expert]
        return elements

    def packed(self, name: str, format: str | None = None) -> "PackedWeight | None":
        """A quantised matrix in the kernels' layout: by default, in the format that suits its type."""
        from budwood import _core

        dtype = self._dtype(name)
        if dtype in _FLOATS:
            return None
        converts = self.architecture.converts(name, self.config)
        block = 256 if dtype.endswith(("_K", "_XS")) else 32
        splits_blocks = converts and self.architecture.moved_columns(name, self.config) % block != 0
        # The gguf package decodes the lattice and ternary types.
        if dtype not in _FORMATS or splits_blocks or self.stored(name).ndim != 2:
            values = self._view(name).T if self.architecture.is_transposed(name) else self._view(name)
            chosen: Any = format or "int8"
            return _core.PackedWeight(_core.from_buffer(values, _core.DType.float32), chosen)
        # Beside Q4_K, int8's rounding is slight and its size is affordable, and all products are of integers.
        default = "int8" if dtype == "Q6_K" and self._has_q4_k else _FORMATS[dtype]
        blocks = self._rows(name)
        if converts:  # which moves whole blocks
            blocks = np.ascontiguousarray(self.architecture.to_model(name, blocks, self.config))
        rows = _core.from_buffer(blocks, _core.DType.uint8)
        weight = _core.PackedWeight.from_ggml(rows, dtype, format or default)
        self.release()
        return weight

    @cached_property
    def _has_q4_k(self) -> bool:
        return any(entry.dtype == "Q4_K" for part in self.parts for entry in part.entries.values())

    def _check_parts(self, metadata: Metadata) -> None:
        if (count := metadata.get("split.count", int, 1)) > len(self.parts):
            raise FormatError(
                f"it is one of {count} parts, which must keep their names, ending in "
                f"-0000N-of-{count:05}.gguf"
            )
        listed = sum(len(part.entries) for part in self.parts)
        if not listed == len(self._owners) == metadata.get("split.tensors.count", int, listed):
            raise FormatError(
                "its parts do not hold the tensors that the first promises; download them all again"
            )

    def _place(self, source: str) -> Iterator[tuple[str, tuple[str, Any]]]:
        """The model's tensors that one of the file's holds, each with its index there."""
        dtype, shape, nbytes = self._owners[source].entries[source]
        block = re.match(r"blk\.(\d{1,4})\.", source)
        if block and int(block[1]) - self.config.get("num_hidden_layers", 0) in range(self._draft_layers):
            return
        if not (name := self.architecture.model_name(source)):
            raise UnsupportedError(
                f"its tensor {excerpt(source)} has no place in a {self.architecture.name} model"
            )
        if not shape or not nbytes or re.fullmatch(r"I\d+", dtype):
            raise FormatError(f"its tensor {excerpt(source)} is empty, or holds whole numbers")
        if EXPERT not in name:
            yield name, (source, ...)
        elif len(shape) == 3 and shape[0] == self.config["num_experts"]:
            yield from ((name.replace(EXPERT, str(expert)), (source, expert)) for expert in range(shape[0]))
        else:
            raise FormatError(f"its tensor {excerpt(source)} does not hold a matrix for each expert")

    def _dtype(self, name: str) -> str:
        source, _ = self._sources[name]
        return self._owners[source].entries[source].dtype

    def _describe(self, name: str) -> tuple[str, tuple[int, ...]]:
        source, expert = self._sources[name]
        dtype, shape, _ = self._owners[source].entries[source]
        self.architecture.row_order(name, shape[0], self.config)  # checks the rows against the heads
        shape = self.architecture.model_shape(name, shape if expert is ... else shape[1:])
        as_stored = dtype in _FLOATS and not self.architecture.converts(name, self.config)
        return dtype if as_stored else "F32", shape[:: -1 if self.architecture.is_transposed(name) else 1]

    def _rows(self, name: str) -> NDArray[Any]:
        """The file's rows, in the model's order."""
        rows = self.stored(name)
        order = self.architecture.row_order(name, len(rows), self.config)
        return rows if order is None else rows[np.argsort(order)]

    def _convert(self, name: str) -> NDArray[Any]:
        values, dtype = self._rows(name), self._dtype(name)
        if self.entries[name].dtype != dtype:
            with naming(self.path):
                values = dequantize(values, dtype)
        if self.architecture.converts(name, self.config):
            values = self.architecture.to_model(name, values, self.config)
        return values.T if self.architecture.is_transposed(name) else values.reshape(self.entries[name].shape)


def _open_parts(path: Path) -> list[GGUFFile]:
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) > 1 and (missing := [part for part in paths if not part.is_file()]):
        raise NotFoundError(
            f"{path} lacks {len(missing)} of its {len(paths)} parts, among them {missing[0].name}; "
            "download or copy them to the same folder"
        )
    return [GGUFFile(part) for part in paths]


def _architecture(metadata: Metadata) -> Architecture:
    if metadata.get("general.type", str, "model") == "adapter":
        raise UnsupportedError("it is an adapter, not a model; name its base model, and it as the adapter")
    if (name := metadata.get("general.architecture", str)) not in ARCHITECTURES:
        raise UnsupportedError(
            f"its architecture, {excerpt(name)}, is not read; Budwood has {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[name]
