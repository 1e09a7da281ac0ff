"""A copy-on-write mapping of a whole file, which lives as long as any array that views it.

Python's `mmap` keeps a file descriptor for each mapping (before 3.13), so a thousand open adapters would
exhaust the usual limit. The C library's does not.
"""

import ctypes
import errno
import mmap
import os
import sys
import weakref
from typing import Any

from budwood.errors import OutOfMemoryError

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

_MAP_FAILED = ctypes.c_void_p(-1).value
# Without this, Linux refuses a writable private mapping that is larger than memory.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


class FileMapping:
    """`numpy.asarray` of this is the file's bytes. Writes to them never reach the file."""

    def __init__(self, descriptor: int, size: int) -> None:
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc.mmap(None, size, protection, mmap.MAP_PRIVATE | _MAP_NORESERVE, descriptor, 0)
        if address == _MAP_FAILED:
            code = ctypes.get_errno()
            if code == errno.ENOMEM:
                raise OutOfMemoryError(f"cannot map {size:,} bytes; is `ulimit -v` or `ulimit -d` too low?")
            raise OSError(code, f"cannot map the file into memory: {os.strerror(code)}")
        self._address: int = address
        self._size = size
        # Not at exit, when other threads and exit handlers may still be reading tensors.
        weakref.finalize(self, _libc.munmap, address, size).atexit = False

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "typestr": "|u1", "shape": (self._size,), "data": (self._address, False)}

    def __reduce__(self) -> Any:
        raise TypeError("an open tensor file cannot be copied or pickled; open its path again")

    def release_all(self) -> None:
        """Drop every page."""
        _libc.madvise(self._address, self._size, mmap.MADV_DONTNEED)

    def release(self, begin: int, end: int) -> None:
        """Drop the pages wholly within a range of bytes. They are read from the file again if needed."""
        begin += -begin % mmap.PAGESIZE
        end -= end % mmap.PAGESIZE
        if begin < end:
            _libc.madvise(self._address + begin, end - begin, mmap.MADV_DONTNEED)
