"""The safetensors header: a little-endian u64 length, then that many bytes of JSON, then the data."""

import itertools
import json
from collections import Counter
from collections.abc import Mapping
from typing import Any, BinaryIO

from budwood.errors import FormatError, InvalidArgumentError, UnsupportedError
from budwood.io.dtypes import ELEMENTS
from budwood.io.layout import Layout, TensorEntry, count_elements, cut_short
from budwood.io.paths import excerpt
from budwood.io.text import parse_json

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
METADATA_KEY = "__metadata__"


def is_safetensors(start: bytes) -> bool:
    """Whether a file starts with a length and a JSON object. Text has no zero bytes to pass for a length."""
    return 0 in start[:8] and start[8:].lstrip(b" \t\r\n")[:1] == b"{"


def read_header(file: BinaryIO, size: int) -> Layout:
    """Parse and check the header of a file of `size` bytes, reading nothing else."""
    length = int.from_bytes(file.read(8), "little")
    if length > MAX_HEADER_BYTES:
        raise FormatError(f"the header claims {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    data_start = 8 + length
    if data_start > size:
        raise cut_short(data_start - size, exact=False)
    try:
        text = file.read(length).decode()
    except UnicodeDecodeError:
        raise FormatError("the header is damaged: it is not UTF-8") from None
    # Objects stay tuples of pairs, which shows duplicate keys without a Python call for each object.
    header = _as_dict(parse_json(text, "the header", object_pairs_hook=tuple), "the header")
    metadata = _parse_metadata(header.pop(METADATA_KEY, None))
    _check_unicode("".join((*header, *metadata, *metadata.values())))
    entries, offsets = _parse_entries(header, data_start)
    _check_tiling(entries, offsets, data_start, size)
    return Layout("safetensors", metadata, entries, offsets, strides={}, data_start=data_start)


def plan_offsets(entries: Mapping[str, TensorEntry]) -> dict[str, int]:
    """Offsets within the data: widest dtype first, which aligns every tensor, then by name."""
    ranks = {dtype: rank for rank, dtype in enumerate(ELEMENTS)}
    offsets, end = {}, 0
    for name in sorted(entries, key=lambda name: (-ranks[entries[name].dtype], name)):
        offsets[name] = end
        end += entries[name].nbytes
    return offsets


def encode_header(
    entries: Mapping[str, TensorEntry], offsets: Mapping[str, int], metadata: Mapping[str, str]
) -> bytes:
    """Everything before the data, padded so that the data starts at a multiple of 8."""
    header: dict[str, Any] = {METADATA_KEY: dict(sorted(metadata.items()))} if metadata else {}
    for name, begin in offsets.items():
        dtype, shape, nbytes = entries[name]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (begin, begin + nbytes)}
    try:
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError:
        raise InvalidArgumentError("a tensor's name or the metadata holds a lone surrogate") from None
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise InvalidArgumentError(
            f"names and metadata take {len(text):,} bytes, and safetensors allows {MAX_HEADER_BYTES:,}"
        )
    return len(text).to_bytes(8, "little") + text


def _as_dict(pairs: Any, what: str) -> dict[str, Any]:
    if type(pairs) is not tuple:
        raise FormatError(f"{what} is not a JSON object")
    fields = dict(pairs)
    if len(fields) != len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise FormatError(f"{what} lists {excerpt(name)} more than once")
    return fields


def _parse_metadata(pairs: Any) -> dict[str, str]:
    metadata = {} if pairs is None else _as_dict(pairs, METADATA_KEY)
    for key, value in metadata.items():
        if type(value) is not str:
            raise FormatError(f"the metadata value of {excerpt(key)} is not a string")
    return metadata


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise FormatError("the header is damaged: it escapes half of a surrogate pair") from None


def _parse_entries(header: dict[str, Any], data_start: int) -> tuple[dict[str, TensorEntry], dict[str, int]]:
    entries, offsets = {}, {}
    checked: dict[tuple[Any, ...], TensorEntry] = {}  # thousands of tensors share a few shapes
    for name, pairs in header.items():
        try:
            fields = dict(pairs)
            dtype, shape, (begin, end) = fields["dtype"], fields["shape"], fields["data_offsets"]
            key = (dtype, end - begin, *shape, *map(type, shape))  # with types, since True == 1 == 1.0
            entry = checked.get(key)
        except (KeyError, TypeError, ValueError, OverflowError):
            raise _malformed(name) from None
        if type(pairs) is not tuple or len(fields) != len(pairs) or type(shape) is not list:
            raise _malformed(name)
        if type(begin) is not int or type(end) is not int or not 0 <= begin <= end < 1 << 64:
            raise FormatError(f"tensor {excerpt(name)} has the invalid data_offsets {excerpt([begin, end])}")
        if entry is None:
            entry = checked[key] = _check_entry(name, dtype, shape, end - begin)
        entries[name] = entry
        offsets[name] = data_start + begin
    return entries, offsets


def _malformed(name: str) -> FormatError:
    return FormatError(f"tensor {excerpt(name)} needs a dtype, a shape and two data_offsets, once each")


def _check_entry(name: str, dtype: Any, shape: list[Any], nbytes: int) -> TensorEntry:
    if dtype not in ELEMENTS:
        raise UnsupportedError(f"tensor {excerpt(name)} has the unknown dtype {excerpt(dtype)}")
    bits = count_elements(shape, name) * ELEMENTS[dtype].bits
    if bits != 8 * nbytes:
        needed = f"{bits:,} bits" if bits % 8 else f"{bits // 8:,} bytes"
        raise FormatError(
            f"tensor {excerpt(name)} is {dtype} {shape}, which takes {needed}, but has {nbytes:,} bytes"
        )
    return TensorEntry(dtype, tuple(shape), nbytes)


def _check_tiling(entries: dict[str, TensorEntry], offsets: dict[str, int], start: int, size: int) -> None:
    sizes = (entry.nbytes for entry in entries.values())
    if [*offsets.values(), size] == list(itertools.accumulate(sizes, initial=start)):
        return  # listed in the order of their data, as most writers do
    end, previous = start, ""
    for begin, nbytes, name in sorted([(offsets[name], entry[2], name) for name, entry in entries.items()]):
        if begin < end:
            raise FormatError(f"tensors {excerpt(previous)} and {excerpt(name)} overlap")
        if begin > end:
            raise FormatError(f"{begin - end:,} bytes before tensor {excerpt(name)} belong to no tensor")
        end, previous = begin + nbytes, name
    if end > size:
        raise cut_short(end - size)
    if end < size:
        raise FormatError(
            f"{size - end:,} extra bytes follow the last tensor, as after a badly resumed download; "
            "download or copy the file again"
        )
