"""The element types of safetensors, and conversions for the floats that NumPy lacks."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from budwood.errors import DTypeError, UnsupportedError


class Element(NamedTuple):
    """An element type."""

    bits: int
    name: str  # as Budwood, PyTorch and NumPy (or ml_dtypes) spell it
    storage: np.dtype[Any] | None  # how NumPy holds the bits; None if unsupported


# In the order of the safetensors package, whose writer lays tensors out from the last of these to the first.
ELEMENTS = {
    "BOOL": Element(8, "bool", np.dtype("?")),
    "F4": Element(4, "float4_e2m1fn", None),
    "F6_E2M3": Element(6, "float6_e2m3fn", None),
    "F6_E3M2": Element(6, "float6_e3m2fn", None),
    "U8": Element(8, "uint8", np.dtype("u1")),
    "I8": Element(8, "int8", np.dtype("i1")),
    "F8_E5M2": Element(8, "float8_e5m2", np.dtype("u1")),
    "F8_E4M3": Element(8, "float8_e4m3fn", np.dtype("u1")),
    "F8_E8M0": Element(8, "float8_e8m0fnu", np.dtype("u1")),
    "F8_E4M3FNUZ": Element(8, "float8_e4m3fnuz", np.dtype("u1")),
    "F8_E5M2FNUZ": Element(8, "float8_e5m2fnuz", np.dtype("u1")),
    "I16": Element(16, "int16", np.dtype("<i2")),
    "U16": Element(16, "uint16", np.dtype("<u2")),
    "F16": Element(16, "float16", np.dtype("<f2")),
    "BF16": Element(16, "bfloat16", np.dtype("<u2")),
    "I32": Element(32, "int32", np.dtype("<i4")),
    "U32": Element(32, "uint32", np.dtype("<u4")),
    "F32": Element(32, "float32", np.dtype("<f4")),
    "C64": Element(64, "complex64", None),
    "F64": Element(64, "float64", np.dtype("<f8")),
    "I64": Element(64, "int64", np.dtype("<i8")),
    "U64": Element(64, "uint64", np.dtype("<u8")),
}
BY_NAME = {element.name: dtype for dtype, element in ELEMENTS.items()}


def is_float(dtype: str) -> bool:
    """Whether a safetensors dtype is a real floating-point type."""
    return dtype.startswith(("F", "BF"))


def storage_type(dtype: str, what: str) -> np.dtype[Any]:
    """The NumPy type that holds `dtype`'s bits. An unsupported one is refused, naming `what` has it."""
    storage = ELEMENTS[dtype].storage if dtype in ELEMENTS else None
    if storage is None:
        supported = ", ".join(name for name, element in ELEMENTS.items() if element.storage is not None)
        raise UnsupportedError(f"{what} has the unsupported dtype {dtype}; convert it to one of {supported}")
    return storage


def decode(raw: NDArray[Any], dtype: str) -> NDArray[np.float32]:
    """The values of stored elements, in a new C-ordered f32 array."""
    if dtype == "BF16":
        bits = raw.astype(np.uint32, order="C")
        bits <<= 16
        return bits.view(np.float32)
    if dtype.startswith("F8"):
        raw = raw.view(_float8(dtype))
    with np.errstate(all="ignore"):  # an f64 beyond f32's range becomes infinite
        return raw.astype(np.float32, order="C")


def encode(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Floats rounded to the nearest of a floating-point `dtype`, ties to even, as stored elements."""
    storage = storage_type(dtype, "the output")
    if values.dtype.kind != "f" or not is_float(dtype):
        raise DTypeError(f"cannot store {values.dtype} values as {dtype}; cast them first")
    with np.errstate(all="ignore"):  # as in PyTorch, overflow shows in the result
        if dtype == "BF16":
            singles = values.astype(np.float32, copy=False)
            bits = singles.view(np.uint32)
            rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            return np.where(np.isnan(singles), 0x7FC0, rounded).astype(storage)
        if dtype.startswith("F8"):
            return values.astype(_float8(dtype)).view(storage)
        return values.astype(storage, copy=False)


def _float8(dtype: str) -> Any:
    import ml_dtypes  # takes up to a second to import

    return getattr(ml_dtypes, ELEMENTS[dtype].name)
