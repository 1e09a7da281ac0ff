"""What a container's parser finds: which tensors there are, and where their bytes lie."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from budwood.errors import FormatError
from budwood.io.paths import excerpt

MAX_AXES = 32
MAX_ELEMENTS = 1 << 56  # so that no count of bytes overflows 64 bits


class TensorEntry(NamedTuple):
    """A stored tensor. `dtype` is spelt as in safetensors ("F32", "BF16", "F8_E4M3"), for any format."""

    dtype: str
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class Layout:
    """A parsed container. Every tensor has been checked to lie within the file."""

    format: Literal["safetensors", "pytorch-zip", "pytorch-legacy"]
    metadata: dict[str, str]
    entries: dict[str, TensorEntry]
    offsets: dict[str, int]  # of each first element, in bytes from the start of the file
    strides: dict[str, tuple[int, ...]]  # in bytes; absent means row-major
    data_start: int = 0
    ignored_globals: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()


def count_elements(shape: Any, name: str) -> int:
    """The elements of a shape that came from a file, which must be one that an array can have."""
    if type(shape) not in (list, tuple) or len(shape) > MAX_AXES:
        raise FormatError(f"the shape of tensor {excerpt(name)} is not a list of at most {MAX_AXES} sizes")
    product = 1
    for size in shape:
        if type(size) is not int or size < 0:
            raise FormatError(f"the shape of tensor {excerpt(name)} holds something other than a size")
        product *= size or 1  # an empty tensor still has strides, which must not overflow
        if product > MAX_ELEMENTS:
            raise FormatError(f"tensor {excerpt(name)} claims an impossibly large shape")
    return 0 if 0 in shape else product


def cut_short(missing: int, *, exact: bool = True) -> FormatError:
    """The error for a file that ends early."""
    count = f"{'' if exact else 'at least '}{missing:,} {'byte is' if missing == 1 else 'bytes are'}"
    return FormatError(f"the file is cut short: {count} missing; download or copy it again")
