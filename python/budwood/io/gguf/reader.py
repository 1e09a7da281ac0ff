"""Opening a GGUF file, with every count and offset checked against its length.

The `gguf` package gives the types and decodes them. Its own reader trusts the lengths in a header, and takes
seconds over a vocabulary, so the header is walked here.
"""

import math
import os
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from budwood.errors import FormatError, UnsupportedError, import_extra
from budwood.io.dtypes import ELEMENTS, decode
from budwood.io.layout import TensorEntry, count_elements, cut_short
from budwood.io.mapping import FileMapping
from budwood.io.paths import describe_failed_download, excerpt, naming, open_input, starts_with

MAGIC = b"GGUF"
MARKER = "budwood_gguf.json"  # in a folder that stands for a GGUF model
PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)  # the name of one file of a split model
MAX_HEADER_BYTES = 100_000_000
MAX_ITEMS = 1 << 21  # strings and tensors in a header; the largest vocabularies, with merges, have 800,000

# By the code of a value's type.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


def is_gguf(path: Path) -> bool:
    """Whether a path is a file that starts as GGUF does."""
    return starts_with(path, MAGIC)


def part_names(name: str) -> list[str]:
    """The files of a model that is split, given the name of one; otherwise just that name."""
    if not (match := PART.fullmatch(name)) or not int(match[2]):
        return [name]
    return [f"{match[1]}-{part + 1:05}-of-{match[2]}.gguf" for part in range(int(match[2]))]


class GGUFFile:
    """A checked file whose tensors are read only when used.

    Attributes:
        path: Where it was opened.
        fields: The metadata, as numbers, strings and lists.
        entries: Each tensor's ggml type, shape in NumPy's order and bytes, by name.
    """

    def __init__(self, path: Path) -> None:
        self._gguf = import_extra("gguf", "gguf")
        self.path = path
        self.fields: dict[str, Any] = {}
        self.entries: dict[str, TensorEntry] = {}
        self._offsets: dict[str, int] = {}
        with open_input(path) as file:
            if not (start := file.read(256)).startswith(MAGIC):
                raise FormatError(f"{path} is {describe_failed_download(start) or 'not a GGUF file'}")
            self._mapping = FileMapping(file.fileno(), os.fstat(file.fileno()).st_size)
        self._bytes: NDArray[np.uint8] = np.asarray(self._mapping)
        with naming(path):
            self._read_header(_Cursor(self._bytes.data))

    def raw(self, name: str) -> NDArray[Any]:
        """A view of the stored elements. A quantised tensor's last axis holds each row's bytes."""
        dtype, shape, nbytes = self.entries[name]
        data = self._bytes[self._offsets[name] :][:nbytes]
        if dtype in ELEMENTS and (storage := ELEMENTS[dtype].storage) is not None:
            return data.view(storage).reshape(shape)
        return data.reshape(*shape[:-1], nbytes // max(math.prod(shape[:-1]), 1))

    def float32(self, name: str) -> NDArray[np.float32]:
        """The values, in a new f32 array."""
        dtype, shape, nbytes = self.entries[name]
        return dequantize(self.raw(name), dtype) if nbytes else np.zeros(shape, np.float32)

    def release(self) -> None:
        """Give back the memory of the pages that have been read."""
        self._mapping.release_all()

    def _read_header(self, cursor: "_Cursor") -> None:
        _, version = cursor.numbers("I", 2)
        if version not in (2, 3):
            swapped = version in (2 << 24, 3 << 24)
            kind = "big-endian GGUF" if swapped else f"GGUF version {version}"
            raise UnsupportedError(f"{kind} is not read; versions 2 and 3 are, in little-endian order")
        tensors, fields = cursor.numbers("Q", 2)
        cursor.expect(tensors + fields, least_bytes=13, weight=16)
        for _ in range(fields):
            (key,) = cursor.strings(1)
            _add_once(self.fields, key, cursor.value())
        for _ in range(tensors):
            self._read_entry(cursor)

        alignment = self.fields.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise FormatError(f"its alignment, {excerpt(alignment)}, is not a power of two")
        start = end = cursor.position + -cursor.position % alignment
        for name in sorted(self._offsets, key=lambda name: (self._offsets[name], self.entries[name].nbytes)):
            self._offsets[name] += start
            if self._offsets[name] < end and self.entries[name].nbytes:
                raise FormatError(
                    f"tensor {excerpt(name)} starts before the last one ends: the header's sizes are wrong; "
                    "download or copy the file again"
                )
            end = self._offsets[name] + self.entries[name].nbytes
        if self.entries and end > len(self._bytes):
            raise cut_short(end - len(self._bytes))

    def _read_entry(self, cursor: "_Cursor") -> None:
        (name,), (axes,) = cursor.strings(1), cursor.numbers("I")
        if axes > 4:
            raise FormatError(f"tensor {excerpt(name)} claims {axes} axes, and GGUF allows 4")
        shape = tuple(cursor.numbers("Q", axes)[::-1])
        (code,), (offset,) = cursor.numbers("I"), cursor.numbers("Q")
        if code not in self._gguf.GGML_QUANT_SIZES:
            raise UnsupportedError(f"tensor {excerpt(name)} has the unknown ggml type {code}")
        dtype = self._gguf.GGMLQuantizationType(code).name
        block, block_bytes = self._gguf.GGML_QUANT_SIZES[code]
        if math.prod(shape[-1:]) % block:
            raise FormatError(f"the rows of tensor {excerpt(name)} are not whole blocks of {dtype}")
        nbytes = count_elements(shape, name) // block * block_bytes
        _add_once(self.entries, name, TensorEntry(dtype, shape, nbytes))
        self._offsets[name] = offset


def dequantize(raw: NDArray[Any], dtype: str) -> NDArray[np.float32]:
    """The values of some rows from `GGUFFile.raw`."""
    if dtype in ELEMENTS:
        return decode(raw, dtype)
    gguf = import_extra("gguf", "gguf")
    try:
        with np.errstate(all="ignore"):  # a damaged scale shows in the values
            values: NDArray[np.float32] = gguf.dequantize(raw, gguf.GGMLQuantizationType[dtype])
    except NotImplementedError:
        raise UnsupportedError(f"tensors of the ggml type {dtype} are not read") from None
    return values


def _add_once(table: dict[str, Any], name: str, value: Any) -> None:
    if name in table:
        raise FormatError(f"its header lists {excerpt(name)} twice")
    table[name] = value


class _Cursor:
    """Reads a header's values in turn, and never past the file or the limits."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._items = 0
        self.position = 0

    def expect(self, count: int, least_bytes: int, weight: int = 1) -> None:
        """Check that so many items can follow, before any time or memory is spent on them."""
        end = self.position + count * least_bytes
        if end > len(self._data):
            raise cut_short(end - len(self._data), exact=False)
        self._items += count * weight
        if end > MAX_HEADER_BYTES or self._items > MAX_ITEMS:
            raise FormatError(f"its header claims over {MAX_HEADER_BYTES:,} bytes or {MAX_ITEMS:,} items")

    def numbers(self, code: str, count: int = 1) -> list[Any]:
        width = struct.calcsize(f"<{code}")
        self.expect(count, width, weight=0)
        start, self.position = self.position, self.position + count * width
        return list(struct.unpack_from(f"<{count}{code}", self._data, start))

    def strings(self, count: int) -> list[str]:
        self.expect(count, _LENGTH.size)
        data, end, strings = self._data, self.position, []
        limit = min(len(data), MAX_HEADER_BYTES)
        for left in range(count - 1, -1, -1):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            if end + left * _LENGTH.size > limit:
                self.expect(1, end + left * _LENGTH.size - self.position)
            strings.append(str(data[start:end], "utf-8", "replace"))
        self.position = end
        return strings

    def value(self) -> Any:
        (kind,), count = self.numbers("I"), None
        if kind == _ARRAY:
            (kind,), (count,) = self.numbers("I"), self.numbers("Q")
            self.expect(count // 4, 4)
        if kind != _STRING and kind not in _NUMBERS:
            raise FormatError(f"its header has a value of the unknown type {kind}; download or copy it again")
        size = 1 if count is None else count
        values = self.strings(size) if kind == _STRING else self.numbers(_NUMBERS[kind], size)
        return values[0] if count is None else values
