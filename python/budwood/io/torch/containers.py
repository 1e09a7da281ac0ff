"""PyTorch's two containers, zip and legacy: where the pickle is, and where each storage's bytes are."""

import struct
import zipfile
from typing import BinaryIO

from budwood.errors import FormatError, UnsupportedError
from budwood.io.dtypes import ELEMENTS
from budwood.io.layout import Layout, cut_short
from budwood.io.paths import excerpt
from budwood.io.torch.pickles import PickleReader
from budwood.io.torch.tensors import Extent, find_tensors, parse_storage

MAX_DIRECTORY_BYTES = 16 << 20  # a zip's list of entries, at about 70 bytes for each storage

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, lengths of the name and of the extra field
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_VERSION = 1001
_BIG_ENDIAN = "it was saved on a big-endian machine; load it with PyTorch and save it again"


def read_zip(file: BinaryIO, size: int, *, unwrap: bool) -> Layout:
    """Parse what `torch.save` has written since PyTorch 1.6."""
    members = _list_members(file, size)
    top = next(
        (name.removesuffix("data.pkl") for name in members if name.split("/")[1:] == ["data.pkl"]), None
    )
    if top is None:
        raise FormatError(
            "this is a zip archive, but not a PyTorch checkpoint (it has no data.pkl); unpack it"
        )
    if f"{top}constants.pkl" in members:
        raise UnsupportedError(
            "this is a TorchScript program; load it with torch.jit.load and save its state_dict()"
        )
    if f"{top}byteorder" in members:
        file.seek(_locate(file, size, members[f"{top}byteorder"]).offset)
        if file.read(3) == b"big":
            raise UnsupportedError(_BIG_ENDIAN)

    pickle = _locate(file, size, members[f"{top}data.pkl"])
    file.seek(pickle.offset)
    reader = PickleReader(file, pickle.nbytes)
    root = reader.read()
    folder = f"{top}data/"
    extents = {
        name.removeprefix(folder): _locate(file, size, member)
        for name, member in members.items()
        if name.startswith(folder)
    }
    return find_tensors("pytorch-zip", root, reader.globals, extents, size, unwrap=unwrap)


def read_legacy(file: BinaryIO, size: int, *, unwrap: bool) -> Layout:
    """Parse the older format: five pickles, then each storage as a u64 count of elements and their bytes."""
    reader = PickleReader(file, size)
    if reader.read() != _LEGACY_MAGIC or reader.read() != _LEGACY_VERSION:
        raise FormatError(
            "it starts like a legacy PyTorch checkpoint, but has another magic number or version"
        )
    system, root, keys = reader.read(), reader.read(), reader.read()
    if isinstance(system, dict) and system.get("little_endian") is False:
        raise UnsupportedError(_BIG_ENDIAN)
    storages = {storage.key: storage for storage in map(parse_storage, reader.persistent)}
    if not isinstance(keys, list) or not all(isinstance(key, str) and key in storages for key in keys):
        raise FormatError("its list of storages does not match its tensors")

    extents, end = {}, file.tell()
    for key in keys:
        storage = storages[key]
        if end + 8 <= size:
            file.seek(end)
            if int.from_bytes(file.read(8), "little") != storage.elements:
                raise FormatError(f"storage {excerpt(key)} does not have the length that its tensors expect")
        extents[key] = Extent(end + 8, storage.elements * ELEMENTS[storage.dtype].bits // 8)
        end += 8 + extents[key].nbytes
    if end > size:
        raise cut_short(end - size)
    return find_tensors("pytorch-legacy", root, reader.globals, extents, size, unwrap=unwrap)


class _SmallReads:
    """A file for `zipfile`, which reads and parses as large a directory as an archive claims to have."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        self._size = size
        self.seek = file.seek
        self.tell = file.tell

    def read(self, count: int = -1) -> bytes:
        if min(count, self._size) > MAX_DIRECTORY_BYTES:
            raise FormatError(f"its zip directory is longer than {MAX_DIRECTORY_BYTES:,} bytes")
        return self._file.read(min(count, self._size))


def _list_members(file: BinaryIO, size: int) -> dict[str, zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(_SmallReads(file, size)) as archive:
            return {member.filename: member for member in archive.infolist()}
    except FormatError:
        raise
    except (zipfile.BadZipFile, ValueError, OverflowError, NotImplementedError, OSError, struct.error):
        raise FormatError(
            "this zip archive's directory is missing or damaged, as when a file is cut short; "
            "download or copy it again"
        ) from None


def _locate(file: BinaryIO, size: int, member: zipfile.ZipInfo) -> Extent:
    name = excerpt(member.filename)
    if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & 1:
        raise UnsupportedError(
            f"its entry {name} is compressed or encrypted, which torch.save never does; "
            "unpack it and pack it again with `zip -0 -r`"
        )
    if 0 <= member.header_offset <= size - _LOCAL_HEADER.size:
        file.seek(member.header_offset)
        signature, name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        offset = member.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        if signature == b"PK\x03\x04" and offset + member.file_size <= size:
            return Extent(offset, member.file_size)
    raise FormatError(
        f"its entry {name} is not where the zip directory says; download or copy the file again"
    )
