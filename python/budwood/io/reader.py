"""Opening a tensor file of any supported format, which is told by its content and never its name."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from budwood.errors import BudwoodError, FormatError, ShapeError
from budwood.io.dtypes import ELEMENTS, decode, storage_type
from budwood.io.layout import Layout, TensorEntry
from budwood.io.mapping import FileMapping
from budwood.io.paths import StrPath, as_path, describe_failed_download, excerpt, naming, open_input
from budwood.io.safetensors.header import is_safetensors, read_header

if TYPE_CHECKING:
    from budwood._core import PackedWeight
    from budwood.tensors import Tensor

__all__ = ["TensorEntry", "TensorFile", "open_tensors", "read_layout"]

_LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46"  # how a pickle of PyTorch's magic number starts


class MissingTensorError(BudwoodError, KeyError):
    """A file has no tensor of that name."""

    __str__ = Exception.__str__  # KeyError would quote the message


class TensorFile:
    """A checked file whose tensors are read only when used. It holds no descriptor, so needs no closing.

    Attributes:
        path: Where it was opened.
        size: Its length in bytes.
        format: "safetensors", "pytorch-zip" or "pytorch-legacy".
        metadata: The header's strings; for PyTorch, the numbers and strings saved beside the tensors.
        entries: Each tensor's dtype, shape and bytes, by name.
        data_start: Where a safetensors file's header ends; 0 for PyTorch.
        ignored_globals: The classes and functions that a PyTorch file names. None was imported or called.
        left_out: Tensors of a PyTorch training checkpoint that are not among its weights.
    """

    def __init__(self, path: Path, layout: Layout, mapping: FileMapping) -> None:
        self._layout = layout
        self._mapping = mapping
        self._bytes: NDArray[np.uint8] = np.asarray(mapping)
        self.path = path
        self.size = len(self._bytes)
        self.format: str = layout.format
        self.metadata = layout.metadata
        self.entries = dict(layout.entries)
        self.data_start = layout.data_start
        self.ignored_globals = layout.ignored_globals
        self.left_out = layout.left_out

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __repr__(self) -> str:
        return f"<TensorFile {str(self.path)!r}: {self.format}, {len(self.entries)} tensors>"

    def raw(self, name: str) -> NDArray[Any]:
        """A read-only view of the stored elements, with bf16 and f8 as unsigned integers."""
        view = self._view(name)
        view.flags.writeable = False
        return view

    def float32(self, name: str) -> NDArray[np.float32]:
        """The values, in a new C-ordered f32 array."""
        return decode(self._view(name), self._entry(name).dtype)

    def tensor(self, name: str) -> "Tensor":
        """A tensor over the mapped bytes, copied only if misaligned. Changes never reach the file."""
        import budwood.tensors  # noqa: F401  (registers the class that the core returns)
        from budwood import _core

        view = self._view(name)
        try:
            return _core.from_buffer(view, _core.DType[ELEMENTS[self._entry(name).dtype].name])
        except ShapeError as error:
            raise ShapeError(f"{self.path}: tensor {excerpt(name)}: {error}") from None

    def stored(self, name: str) -> NDArray[Any]:
        """The elements as they lie in the file, where that differs from `raw`."""
        return self.raw(name)

    def packed(self, name: str, format: str | None = None) -> "PackedWeight | None":
        """A matrix that is stored quantised, with no detour through floats; in `format`, if given."""
        return None

    def release(self, name: str | None = None) -> None:
        """Give back the memory of a tensor, or of them all. Views stay valid, but may lose changes.

        The system maps a tensor's neighbours along with it, so only releasing all leaves nothing behind.
        """
        if name is None:
            self._mapping.release_all()
        elif self._entry(name).nbytes:
            view = self._view(name)
            begin = self._layout.offsets[name]
            last = sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
            self._mapping.release(begin, begin + last + view.itemsize)

    def _entry(self, name: str) -> TensorEntry:
        if name not in self._layout.entries:
            raise MissingTensorError(f"{self.path} has no tensor {excerpt(name)}")
        return self._layout.entries[name]

    def _view(self, name: str) -> NDArray[Any]:
        dtype, shape, nbytes = self._entry(name)
        storage = storage_type(dtype, f"{self.path}: tensor {excerpt(name)}")
        if not nbytes:
            return np.empty(shape, storage)
        offset, strides = self._layout.offsets[name], self._layout.strides.get(name)
        return np.ndarray(shape, storage, self._bytes, offset, strides)


def open_tensors(path: StrPath, *, unwrap: bool = True) -> TensorFile:
    """Open a safetensors or PyTorch file, reading only its header and running no code from it.

    Nested values of a PyTorch file get dotted names. If it keeps its weights under `state_dict`,
    `model_state_dict` or `model`, only those are listed, without that prefix, unless `unwrap` is false.
    """
    path = as_path(path)
    if path.exists() and not path.is_file() and not path.is_dir():
        raise FormatError(f"{path} is a pipe or a device, which cannot be mapped; copy it to a file first")
    with open_input(path) as file:
        size = os.fstat(file.fileno()).st_size
        with naming(path):
            layout = read_layout(file, size, unwrap=unwrap)
        return TensorFile(path, layout, FileMapping(file.fileno(), size))


def read_layout(file: BinaryIO, size: int, *, unwrap: bool = True) -> Layout:
    """Identify and parse a container of `size` bytes."""
    start = file.read(256)
    file.seek(0)
    # A header's length can look like any magic number, but the others never have a brace as ninth byte.
    if is_safetensors(start):
        return read_header(file, size)
    if start.startswith(b"PK\x03\x04"):
        from budwood.io.torch.containers import read_zip

        return read_zip(file, size, unwrap=unwrap)
    if start.startswith(b"\x80") and _LEGACY_MAGIC in start[:17]:
        from budwood.io.torch.containers import read_legacy

        return read_legacy(file, size, unwrap=unwrap)
    raise FormatError(f"this is {_describe(start)}")


def _describe(start: bytes) -> str:
    if not start:
        return "an empty file; download or copy it again"
    if advice := describe_failed_download(start):
        return advice
    if not any(start):
        return "a run of zero bytes, as an unfinished download leaves; download or copy the file again"
    for magic, kind in (
        (b"GGUF", "a GGUF file"),
        (b"\x93NUMPY", "a NumPy array (see numpy.load)"),
        (b"\x89HDF", "an HDF5 file"),
        (b"\x1f\x8b", "a gzip archive (unpack it first)"),
        ((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), "a plain pickle"),
        ((b'{"', b"{\n", b"{\r"), "JSON text"),
    ):
        if start.startswith(magic):
            return f"{kind}, not a safetensors file or a PyTorch checkpoint"
    return f"neither a safetensors file nor a PyTorch checkpoint: it starts with {start[:16]!r}"
