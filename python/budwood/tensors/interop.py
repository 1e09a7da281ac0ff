"""Sharing memory with NumPy, PyTorch and anything else that speaks DLPack."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from budwood import _core
from budwood.errors import DTypeError
from budwood.tensors import dtypes

if TYPE_CHECKING:
    from budwood.tensors.core import Tensor

DLPACK_CPU = (1, 0)  # kDLCPU, device 0


def from_numpy(array: NDArray[Any]) -> Tensor:
    """A tensor over the array's own memory, of the same type.

    An array that is read-only, misaligned, byte-swapped or reversed is copied.
    """
    if not isinstance(array, np.ndarray):
        raise DTypeError(f"from_numpy: expected a NumPy array, got {type(array).__name__}; use tensor()")
    dtype = dtypes.from_numpy_dtype(array.dtype)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if dtype in dtypes.EXTENDED:
        array = array.view(f"u{array.itemsize}")  # ml_dtypes arrays refuse the buffer protocol
    return _core.from_buffer(array, dtype)


def raw_array(tensor: Tensor) -> NDArray[Any]:
    """An array over the tensor's memory, in which bfloat16 and float8 appear as unsigned integers."""
    if tensor.dtype in dtypes.EXTENDED:
        tensor = _core.bitcast(tensor, dtypes.uint16 if tensor.dtype is dtypes.bfloat16 else dtypes.uint8)
    return np.asarray(memoryview(tensor))


def to_numpy(tensor: Tensor, *, force: bool = False) -> NDArray[Any]:
    """An array over the tensor's memory. Autograd does not see writes to it; `force` changes nothing."""
    array = raw_array(tensor)
    return array.view(dtypes.to_numpy_dtype(tensor.dtype)) if tensor.dtype in dtypes.EXTENDED else array


def readable_array(tensor: Tensor) -> NDArray[Any]:
    """The tensor's values in one of NumPy's own types."""
    if tensor.dtype in dtypes.EXTENDED:
        tensor = _core.cast(_core.detach(tensor), dtypes.float32)
    return raw_array(tensor)


def from_dlpack(source: Any) -> Tensor:
    """A tensor over the memory of a DLPack producer, such as a PyTorch tensor, or of a capsule."""
    if isinstance(source, _core.TensorBase):
        return _core.detach(source)  # through a capsule, each tensor would own the last, without limit
    if hasattr(source, "__dlpack__"):
        try:
            source = source.__dlpack__(max_version=(1, 0))
        except TypeError:  # a producer from before DLPack 1.0
            source = source.__dlpack__()
    elif type(source).__name__ != "PyCapsule":
        raise DTypeError(f"from_dlpack: {type(source).__name__} does not support DLPack")
    return _core.from_dlpack(source)


def to_dlpack(
    tensor: Tensor,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """A DLPack capsule of the tensor's memory, without its history."""
    if dl_device is not None and tuple(dl_device) != DLPACK_CPU:
        raise BufferError(f"a Budwood tensor lives on the CPU and cannot be exported to device {dl_device}")
    if stream is not None:
        raise BufferError(f"a tensor on the CPU has no streams, so stream must be None, not {stream!r}")
    shared = _core.detach(tensor)
    versioned = max_version is not None and max_version[0] >= 1
    return _core.to_dlpack(_core.clone(shared) if copy else shared, versioned, bool(copy))
