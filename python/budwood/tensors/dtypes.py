"""Element types under PyTorch's names, and the one device."""

import builtins
from dataclasses import dataclass
from typing import Any

import numpy as np

from budwood._core import DType
from budwood.errors import DTypeError, UnsupportedError

bool = DType.bool
uint8 = DType.uint8
int8 = DType.int8
uint16 = DType.uint16
int16 = DType.int16
uint32 = DType.uint32
int32 = DType.int32
uint64 = DType.uint64
int64 = DType.int64
float8_e4m3fn = DType.float8_e4m3fn
float8_e5m2 = DType.float8_e5m2
float8_e4m3fnuz = DType.float8_e4m3fnuz
float8_e5m2fnuz = DType.float8_e5m2fnuz
float8_e8m0fnu = DType.float8_e8m0fnu
float16 = DType.float16
bfloat16 = DType.bfloat16
float32 = DType.float32
float64 = DType.float64

# NumPy has no such types; ml_dtypes supplies them under the same names.
EXTENDED = frozenset(dtype for dtype in DType if dtype.name.startswith(("bfloat", "float8")))
_FROM_NUMPY = {np.dtype(dtype.name): dtype for dtype in DType if dtype not in EXTENDED}


def from_numpy_dtype(dtype: np.dtype[Any]) -> DType:
    """The element type that holds the values of a NumPy or ml_dtypes type."""
    found = _FROM_NUMPY.get(dtype) or DType.__members__.get(dtype.name)
    if found is None:
        raise DTypeError(f"a tensor holds bools, integers or floats, not NumPy's {dtype}")
    return found


def to_numpy_dtype(dtype: DType) -> np.dtype[Any]:
    """The NumPy type of an element type."""
    if dtype in EXTENDED:
        import ml_dtypes  # slow to import, so only on demand

        dtype_class: type = getattr(ml_dtypes, dtype.name)
        return np.dtype(dtype_class)
    return np.dtype(dtype.name)


def as_dtype(dtype: object, default: DType) -> DType:
    """Check a `dtype=` argument. Python's `bool`, `int` and `float` stand for bool, int64 and float32."""
    if dtype is None:
        return default
    if isinstance(dtype, DType):
        return dtype
    for kind, meaning in ((builtins.bool, bool), (int, int64), (float, float32)):
        if dtype is kind:
            return meaning
    raise DTypeError(f"dtype must be one of Budwood's, such as budwood.float32, not {dtype!r}")


def check_device(device: object) -> None:
    """Accept the `device=` of code written for PyTorch, as long as it names the CPU."""
    if device is not None and str(device).partition(":")[0] != "cpu":
        raise UnsupportedError(f"Budwood runs on the CPU only; use 'cpu' in place of {device!r}")


class Device(str):
    """A device's name, with the `type` that code written for PyTorch reads."""

    __slots__ = ()
    type = "cpu"


CPU = Device("cpu")


def device(name: str) -> Device:
    """The device of that name, for code written for PyTorch. There is only "cpu"."""
    check_device(name)
    return CPU


@dataclass(frozen=True)
class FloatInfo:
    """The limits of a floating-point type."""

    bits: int
    eps: float
    min: float
    max: float
    tiny: float


@dataclass(frozen=True)
class IntegerInfo:
    """The limits of an integer type."""

    bits: int
    min: int
    max: int


def finfo(dtype: DType = float32) -> FloatInfo:
    """The limits of a floating-point type."""
    if not dtype.is_floating_point:
        raise DTypeError(f"finfo: {dtype.name} is not a floating-point type; use iinfo")
    if dtype in EXTENDED:
        import ml_dtypes

        info = ml_dtypes.finfo(to_numpy_dtype(dtype))
    else:
        info = np.finfo(to_numpy_dtype(dtype))
    return FloatInfo(info.bits, float(info.eps), float(info.min), float(info.max), float(info.tiny))


def iinfo(dtype: DType) -> IntegerInfo:
    """The limits of an integer type."""
    if dtype.is_floating_point or dtype is bool:
        raise DTypeError(f"iinfo: {dtype.name} is not an integer type")
    info = np.iinfo(dtype.name)
    return IntegerInfo(info.bits, info.min, info.max)
