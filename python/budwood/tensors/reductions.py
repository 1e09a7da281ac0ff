"""Reductions, scans and orderings along dimensions. `dim=None` means all of them."""

from __future__ import annotations

import builtins
import math
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

import numpy as np

from budwood import _core
from budwood._core import DType, Reduction, TensorBase
from budwood.checks import refusal
from budwood.errors import DTypeError, OutOfRangeError, ShapeError
from budwood.tensors import pointwise
from budwood.tensors.arguments import Dims, axes_of, axis_of, numpy_keywords
from budwood.tensors.creation import as_tensor, tensor
from budwood.tensors.interop import readable_array

if TYPE_CHECKING:
    from budwood.tensors.core import Tensor


class Selection(NamedTuple):
    """Elements chosen along a dimension, and where they stood."""

    values: Tensor
    indices: Tensor


def _reduce(op: Reduction, input: Tensor, dim: Dims, keepdim: bool, dtype: DType | None = None) -> Tensor:
    axes = axes_of(op.name, dim, len(input.shape))
    if dtype is None:
        return _core.reduce(op, input, axes, keepdim)
    return _core.reduce(op, input.to(dtype), axes, keepdim).to(dtype)


def _count(name: str, input: Tensor, dim: Dims) -> int:
    shape = input.shape
    return math.prod(shape[axis] for axis in axes_of(name, dim, len(shape)))


def _widened(name: str, input: Tensor) -> Tensor:
    """Floats in f32, so that the steps of a composed reduction neither overflow nor round."""
    if not input.dtype.is_floating_point:
        raise DTypeError(f"{name}: expected floats, got {input.dtype.name}; call .float() first")
    return input.float() if input.dtype.itemsize == 2 else input


@numpy_keywords
def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The sum. Bools and integers sum to int64."""
    return _reduce(Reduction.sum, input, dim, keepdim, dtype)


@numpy_keywords
def prod(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The product."""
    return _reduce(Reduction.prod, input, dim, keepdim, dtype)


@numpy_keywords
def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The largest value. Ties share its gradient."""
    return _reduce(Reduction.amax, input, dim, keepdim)


@numpy_keywords
def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The smallest value. Ties share its gradient."""
    return _reduce(Reduction.amin, input, dim, keepdim)


@numpy_keywords
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The mean of floats."""
    input = as_tensor(input, dtype) if dtype else input
    return (sum(_widened("mean", input), dim, keepdim) / _count("mean", input, dim)).to(input.dtype)


def _variance(
    name: str, input: Tensor, dim: Dims, unbiased: bool, keepdim: bool, correction: float | None
) -> Tensor:
    if isinstance(dim, bool):  # PyTorch's `var(unbiased)`
        return _variance(name, input, None, dim, keepdim, correction)
    correction = unbiased if correction is None else correction
    values = _widened(name, input)
    centred = values - mean(values, dim, keepdim=True)
    return sum(centred * centred, dim, keepdim) / builtins.max(_count(name, input, dim) - correction, 0)


def _root(squares: Tensor, p: float = 2) -> Tensor:
    """The p-th root, with a gradient of zero rather than NaN at zero."""
    zero = squares == 0
    safe = pointwise.where(zero, 1.0, squares)
    return pointwise.where(zero, 0.0, safe.sqrt() if p == 2 else safe ** (1 / p))


@numpy_keywords
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The variance, over the count less `correction`: 1 by default, or 0 if not `unbiased`."""
    return _variance("var", input, dim, unbiased, keepdim, correction).to(input.dtype)


@numpy_keywords
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`."""
    return _root(_variance("std", input, dim, unbiased, keepdim, correction)).to(input.dtype)


@numpy_keywords
def norm(
    input: Tensor, p: float | Literal["fro"] | None = 2, dim: Dims = None, keepdim: bool = False
) -> Tensor:
    """The vector p-norm of the elements."""
    values = _widened("norm", input)
    if p is None or p in (2, "fro"):
        result = _root(sum(values * values, dim, keepdim))
    elif isinstance(p, str):
        raise refusal("norm's p", "a number or 'fro' (linalg.matrix_norm has the others)", p)
    elif p == 0:
        result = sum(values != 0, dim, keepdim)
    elif math.isinf(p):
        result = (amax if p > 0 else amin)(values.abs(), dim, keepdim)
    else:
        result = _root(sum(values.abs() ** p, dim, keepdim), p)
    return result.to(input.dtype)


@numpy_keywords
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow."""
    values = input.float()
    peak = amax(values.detach(), dim, keepdim=True).nan_to_num(0.0, 0.0, 0.0) if values.numel() else 0.0
    result = sum((values - peak).exp(), dim, keepdim=True).log() + peak
    result = result if keepdim else result.squeeze(dim)
    return result.to(input.dtype) if input.dtype.is_floating_point else result


def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """How many elements are not zero."""
    return sum(input.bool(), dim)


@numpy_keywords
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether some element is non-zero."""
    return sum(input.bool(), dim, keepdim) > 0


@numpy_keywords
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether every element is non-zero."""
    return sum(input.bool(), dim, keepdim) == _count("all", input, dim)


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and values."""
    return input.shape == other.shape and bool(all(input == other))


def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(all(pointwise.isclose(input, other, rtol, atol, equal_nan)))


def _along(name: str, input: Tensor, dim: int) -> tuple[Tensor, int]:
    """The tensor and axis to hand to the core, where a scalar is a vector of one."""
    ndim = len(input.shape)
    return input if ndim else input.reshape(1), axis_of(name, dim, ndim)


def _shaped(result: Tensor, input: Tensor) -> Tensor:
    return result if input.shape else result.reshape(())


@numpy_keywords
def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The running sum."""
    result = _core.cumsum(*_along("cumsum", as_tensor(input, dtype), dim))
    return _shaped(as_tensor(result, dtype), input)


@numpy_keywords
def softmax(input: Tensor, dim: int = -1, dtype: DType | None = None) -> Tensor:
    """exp(x), scaled to sum to 1 along a dimension."""
    return _shaped(_core.softmax(*_along("softmax", input.to(dtype) if dtype else input, dim), False), input)


@numpy_keywords
def log_softmax(input: Tensor, dim: int = -1, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, computed stably."""
    return _shaped(
        _core.softmax(*_along("log_softmax", input.to(dtype) if dtype else input, dim), True), input
    )


def _arg_extreme(name: str, input: Tensor, dim: int | None, keepdim: bool, largest: bool) -> Tensor:
    values, axis = (input.flatten(), 0) if dim is None else _along(name, input, dim)
    if values.shape[axis] == 0:
        raise ShapeError(f"{name}: shape {input.shape} has no element to choose")
    indices = _core.arg_extreme(values, axis, largest)
    if dim is None:
        return indices.reshape([1] * input.ndim if keepdim else ())
    return _shaped(indices, input) if keepdim else indices.squeeze(axis)


@numpy_keywords
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The first index of the largest value; with no `dim`, in the flattened tensor."""
    return _arg_extreme("argmax", input, dim, keepdim, True)


@numpy_keywords
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The first index of the smallest value; with no `dim`, in the flattened tensor."""
    return _arg_extreme("argmin", input, dim, keepdim, False)


def _select(input: Tensor, dim: int, indices: Tensor, keepdim: bool = True) -> Selection:
    if not input.shape:
        return Selection(input.clone(), indices.reshape(()))
    values = _core.gather(input, dim, indices)
    return Selection(values, indices) if keepdim else Selection(values.squeeze(dim), indices.squeeze(dim))


def _extreme(input: Tensor, dim: Any, keepdim: bool, largest: bool) -> Tensor | Selection:
    if dim is None:
        return (amax if largest else amin)(input)
    if isinstance(dim, TensorBase):
        return (pointwise.maximum if largest else pointwise.minimum)(input, as_tensor(dim))
    return _select(input, dim, _arg_extreme("max" if largest else "min", input, dim, True, largest), keepdim)


@overload
def max(input: Tensor, dim: Tensor | None = None) -> Tensor: ...
@overload
def max(input: Tensor, dim: int, keepdim: bool = False) -> Selection: ...
@numpy_keywords
def max(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor | Selection:
    """The largest element; the values and indices along a dimension; or `maximum` with another tensor."""
    return _extreme(input, dim, keepdim, largest=True)


@overload
def min(input: Tensor, dim: Tensor | None = None) -> Tensor: ...
@overload
def min(input: Tensor, dim: int, keepdim: bool = False) -> Selection: ...
@numpy_keywords
def min(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor | Selection:
    """The smallest element; the values and indices along a dimension; or `minimum` with another tensor."""
    return _extreme(input, dim, keepdim, largest=False)


@numpy_keywords
def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The indices that sort a dimension. The sort is always stable, and NaN counts as the largest."""
    return _shaped(_core.argsort(*_along("argsort", input, dim), descending), input)


@numpy_keywords
def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Selection:
    """The sorted values and their indices, as `argsort` orders them."""
    return _select(input, dim, argsort(input, dim, descending))


def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Selection:
    """The `k` largest (or smallest) values and their indices, always in order."""
    values, axis = _along("topk", input, dim)
    if not 0 <= k <= values.shape[axis]:
        raise OutOfRangeError(f"topk: k = {k} is out of range for dimension {dim} of shape {input.shape}")
    if k == 1:
        return _select(input, axis, _core.arg_extreme(values, axis, largest))
    size = values.shape[axis]
    if k == 0:
        return _select(input, axis, argsort(values.narrow(axis, 0, 0), axis))
    # Partitioning first leaves only k values to sort.
    ranked = np.argpartition(readable_array(values), size - k if largest else k - 1, axis)
    chosen = as_tensor(ranked).narrow(axis, size - k if largest else 0, k)
    order = _core.argsort(_core.gather(values.detach(), axis, chosen), axis, largest)
    return _select(input, axis, _core.gather(chosen, axis, order))


def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower middle element, or NaN if there is one; along a dimension, the values and indices."""
    values, axis = (input.flatten(), 0) if dim is None else _along("median", input, dim)
    if values.shape[axis] == 0:
        raise ShapeError(f"median: shape {input.shape} has no element to choose")
    middle = argsort(values, axis).narrow(axis, (values.shape[axis] - 1) // 2, 1)
    indices = pointwise.where(any(values.isnan(), axis, True), argmax(values, axis, True), middle)
    return (
        _select(values, 0, indices, False).values if dim is None else _select(input, axis, indices, keepdim)
    )


def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct values, or entries of `dim`, in order; if asked, also the inverse and the counts."""
    axis = None if dim is None else axis_of("unique", dim, input.ndim)
    values, inverse, counts = np.unique(
        readable_array(input), return_inverse=True, return_counts=True, axis=axis
    )
    inverse = inverse.reshape(input.shape if dim is None else -1)  # NumPy's versions differ on its shape
    extras = [
        tensor(extra) for extra, wanted in ((inverse, return_inverse), (counts, return_counts)) if wanted
    ]
    return (tensor(values, input.dtype), *extras) if extras else tensor(values, input.dtype)
