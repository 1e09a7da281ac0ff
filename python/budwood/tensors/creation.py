"""Constructors. Each takes `dtype` and `requires_grad`, and a `device` that can only be the CPU."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np

from budwood import _core
from budwood._core import DType, TensorBase
from budwood.errors import DTypeError, InvalidArgumentError
from budwood.tensors import dtypes
from budwood.tensors.arguments import Sizes, either_way, integers
from budwood.tensors.interop import from_dlpack, from_numpy

if TYPE_CHECKING:
    from budwood.tensors.core import Tensor


class Options(TypedDict, total=False):
    """The keywords that every constructor takes."""

    dtype: DType | None
    device: object
    requires_grad: bool


def dtype_from(options: Options, default: DType) -> DType:
    """Check a constructor's keywords, and return the element type that they ask for."""
    for keyword in options.keys() - Options.__optional_keys__:
        raise DTypeError(f"unexpected keyword {keyword!r}; constructors take dtype, device and requires_grad")
    dtypes.check_device(options.get("device"))
    return dtypes.as_dtype(options.get("dtype"), default)


def finish(values: Tensor, options: Options, default: DType) -> Tensor:
    """Give freshly made values the type and gradient flag that a constructor was asked for."""
    dtype = dtype_from(options, default)
    if values.dtype is not dtype:
        values = _core.cast(values, dtype)
    if options.get("requires_grad"):
        values.requires_grad = True
    return values


def _with_arrays(data: Any) -> Any:
    if isinstance(data, (list, tuple)):
        return list(map(_with_arrays, data))
    return data.__array__() if hasattr(data, "__array__") else data


def _view_of(data: Any) -> Tensor:
    if isinstance(data, TensorBase):
        return _core.detach(data)
    if isinstance(data, np.ndarray):
        return from_numpy(data)
    if hasattr(data, "__dlpack__"):
        return from_dlpack(data.detach() if hasattr(data, "detach") else data)
    try:
        try:
            array = np.asarray(data)
        except TypeError:  # NumPy cannot read the elements of bfloat16 and float8 tensors
            array = np.asarray(_with_arrays(data))
    except ValueError as error:
        raise InvalidArgumentError(f"tensor: the rows differ in length ({error})") from None
    return from_numpy(array)


def _natural_dtype(values: Tensor) -> DType:
    return dtypes.float32 if values.dtype is dtypes.float64 else values.dtype


def tensor(
    data: Any, dtype: DType | None = None, *, device: object = None, requires_grad: bool = False
) -> Tensor:
    """A copy of a number, nested list, array or tensor. float64 becomes float32 unless `dtype` is given."""
    values = _view_of(data)
    dtype = dtypes.as_dtype(dtype, _natural_dtype(values))
    copied = _core.clone(values if dtype is values.dtype else _core.cast(values, dtype))
    return finish(copied, {"device": device, "requires_grad": requires_grad}, dtype)


def is_tensor(value: object) -> bool:
    """Whether this is one of Budwood's tensors."""
    return isinstance(value, TensorBase)


def as_tensor(data: Any, dtype: DType | None = None, device: object = None) -> Tensor:
    """Like `tensor`, but shares memory where it can, and a tensor keeps its type and history."""
    options: Options = {"dtype": dtype, "device": device}
    if isinstance(data, TensorBase):
        return finish(data, options, data.dtype)  # type: ignore[arg-type]
    values = _view_of(data)
    return finish(values, options, _natural_dtype(values))


def empty(*sizes: Sizes, size: Sizes | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor whose values are whatever its buffer last held."""
    dtype = dtype_from(options, dtypes.float32)
    return finish(_core.empty(either_way("empty", sizes, size), dtype), options, dtype)


def full(size: Sizes, fill_value: Any, **options: Unpack[Options]) -> Tensor:
    """A tensor of one value, whose Python type gives the default element type."""
    if hasattr(fill_value, "item"):  # a tensor's or NumPy's scalar
        fill_value = fill_value.item()
    if not isinstance(fill_value, (int, float)):
        raise DTypeError(f"full: the value must be a number, not {type(fill_value).__name__}")
    dtype = dtype_from(options, dtypes.as_dtype(type(fill_value), dtypes.float32))
    return finish(_core.full(integers("full", (size,)), fill_value, dtype), options, dtype)


def zeros(*sizes: Sizes, size: Sizes | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of zeros."""
    return full(either_way("zeros", sizes, size), 0.0, **options)


def ones(*sizes: Sizes, size: Sizes | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of ones."""
    return full(either_way("ones", sizes, size), 1.0, **options)


def like(input: Tensor, options: Options) -> Options:
    """`options`, with `input`'s element type as the default."""
    return {**options, "dtype": dtype_from(options, input.dtype)}


def empty_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """An uninitialised tensor of `input`'s shape and type."""
    return empty(input.shape, **like(input, options))


def full_like(input: Tensor, fill_value: float, **options: Unpack[Options]) -> Tensor:
    """One value, in `input`'s shape and type."""
    return full(input.shape, fill_value, **like(input, options))


def zeros_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Zeros of `input`'s shape and type."""
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Ones of `input`'s shape and type."""
    return full_like(input, 1, **options)


def new_empty(input: Tensor, *size: Sizes, **options: Unpack[Options]) -> Tensor:
    """An uninitialised tensor of this one's type."""
    return empty(*size, **like(input, options))


def new_full(input: Tensor, size: Sequence[int], fill_value: float, **options: Unpack[Options]) -> Tensor:
    """One value, in this tensor's type."""
    return full(size, fill_value, **like(input, options))


def new_zeros(input: Tensor, *size: Sizes, **options: Unpack[Options]) -> Tensor:
    """Zeros of this tensor's type."""
    return zeros(*size, **like(input, options))


def new_ones(input: Tensor, *size: Sizes, **options: Unpack[Options]) -> Tensor:
    """Ones of this tensor's type."""
    return ones(*size, **like(input, options))


def new_tensor(input: Tensor, data: Any, **options: Unpack[Options]) -> Tensor:
    """A copy of `data` in this tensor's type."""
    return tensor(data, **like(input, options))


def arange(start: float, end: float | None = None, step: float = 1, **options: Unpack[Options]) -> Tensor:
    """`start`, `start + step`, ... short of `end`: int64 if all three are integers, else float32."""
    given = (0, start, step) if end is None else (start, end, step)
    bounds = [_core.item(bound) if isinstance(bound, TensorBase) else bound for bound in given]
    if bounds[2] == 0 or not np.isfinite(bounds).all():
        raise InvalidArgumentError(f"arange: cannot count from {bounds[0]} to {bounds[1]} by {bounds[2]}")
    whole = all(isinstance(bound, numbers.Integral) for bound in bounds)
    values = np.arange(bounds[0], bounds[1], bounds[2], dtype=np.int64 if whole else np.float64)
    return finish(_core.clone(from_numpy(values)), options, dtypes.int64 if whole else dtypes.float32)


def linspace(start: float, end: float, steps: int, **options: Unpack[Options]) -> Tensor:
    """`steps` evenly spaced values from `start` to `end`, both included."""
    if steps < 0:
        raise InvalidArgumentError(f"linspace: steps must not be negative, got {steps}")
    return finish(_core.clone(from_numpy(np.linspace(start, end, steps))), options, dtypes.float32)


def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    """An `n` by `m` matrix with ones on its diagonal."""
    return finish(arange(n).unsqueeze(1) == arange(n if m is None else m), options, dtypes.float32)
