"""`x[key]`, `x[key] = value`, and the functions that choose or place elements by index."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

from budwood import _core
from budwood._core import TensorBase
from budwood.errors import DTypeError, InvalidArgumentError, OutOfRangeError, ShapeError
from budwood.tensors import shapes
from budwood.tensors.arguments import axis_of, broadcast_shape, check_expands
from budwood.tensors.creation import arange, as_tensor, tensor
from budwood.tensors.grad_mode import is_tracked
from budwood.tensors.interop import from_numpy, raw_array, readable_array

if TYPE_CHECKING:
    from budwood.tensors.core import Tensor

# The index arrays of a key, by the axis that each applies to. All entries are in [0, size).
_Picks: TypeAlias = dict[int, NDArray[np.int64]]


def _entry(entry: Any) -> Any:
    """One part of a key as an int, slice, None, Ellipsis, or array of integers or bools."""
    if type(entry) in (int, slice) or entry is None or entry is Ellipsis:
        return entry
    array = readable_array(as_tensor(entry)) if isinstance(entry, TensorBase) else np.asarray(entry)
    if isinstance(entry, (list, tuple)) and array.size == 0:
        return array.astype(np.int64)
    if array.dtype.kind not in "iub":
        raise DTypeError(f"an index is an integer, slice, None, ..., or integers or bools; got {array.dtype}")
    return array if array.ndim or array.dtype == np.bool_ else operator.index(array)


def _axes_taken(entry: Any) -> int:
    if entry is None or entry is Ellipsis:
        return 0
    return entry.ndim if isinstance(entry, np.ndarray) and entry.dtype == np.bool_ else 1


def _sliced(x: Tensor, axis: int, part: slice) -> Tensor:
    if part.step is not None and part.step <= 0:
        raise InvalidArgumentError(f"a slice's step must be positive, got {part.step}; use flip to reverse")
    start, stop, step = part.indices(x.shape[axis])
    return _core.slice(x, axis, start, max(start, stop), step)


def _wrapped(indices: NDArray[Any], size: int) -> NDArray[np.int64]:
    if indices.size:
        for extreme in (int(indices.min()), int(indices.max())):
            if not -size <= extreme < size:
                raise OutOfRangeError(f"index {extreme} is out of range for a dimension of size {size}")
    wide = indices.astype(np.int64)
    wide[wide < 0] += size
    return wide


def _resolve(x: Tensor, key: Any) -> tuple[Tensor, _Picks]:
    """Apply a key's integers, slices and Nones as a view, and return the index arrays that remain."""
    entries = [_entry(entry) for entry in key] if isinstance(key, tuple) else [_entry(key)]
    skipped = len(x.shape) - sum(map(_axes_taken, entries))
    if skipped < 0:
        raise OutOfRangeError(f"too many indices for a tensor of shape {x.shape}")
    if sum(entry is Ellipsis for entry in entries) > 1:
        raise InvalidArgumentError("an index can hold only one ellipsis")
    picks: _Picks = {}
    axis = 0
    for entry in entries:
        if isinstance(entry, int):
            x = shapes.select(x, axis, entry)
        elif entry is Ellipsis:
            axis += skipped
        elif entry is None or isinstance(entry, slice):
            x = shapes.unsqueeze(x, axis) if entry is None else _sliced(x, axis, entry)
            axis += 1
        elif entry.dtype != np.bool_:
            picks[axis] = _wrapped(entry, x.shape[axis])
            axis += 1
        else:
            if entry.ndim == 0:
                x, entry = shapes.unsqueeze(x, axis), entry[None]
            if entry.shape != x.shape[axis : axis + entry.ndim]:
                raise ShapeError(
                    f"index: a mask of shape {entry.shape} does not fit {x.shape} at axis {axis}"
                )
            picks.update(enumerate(entry.nonzero(), axis))
            axis += entry.ndim
    return x, picks


def _merged(x: Tensor, picks: _Picks) -> tuple[Tensor, int, tuple[int, ...]]:
    """`x` with the picked axes side by side, the first of them, and the shape of the selection.

    Adjacent picked axes stay where they are; otherwise they move to the front.
    """
    axes = list(picks)
    first = axes[0]
    if axes[-1] - first >= len(axes):
        x, first = shapes.movedim(x, axes, range(len(axes))), 0
    picked = broadcast_shape("index", [indices.shape for indices in picks.values()])
    return x, first, (*x.shape[:first], *picked, *x.shape[first + len(axes) :])


def getitem(x: Tensor, key: Any) -> Tensor:
    """Integers, slices, None and ... give a view. Lists, integer tensors and masks give a copy."""
    view, picks = _resolve(x, key)
    if not picks:
        view = shapes.reshape_as(x, x) if view is x else view
        view._origin = (x, key)
        return view
    view, first, _ = _merged(view, picks)
    flat: Any = 0
    for axis, indices in enumerate(picks.values(), first):
        flat = flat * view.shape[axis] + indices
    if len(picks) > 1:
        view = shapes.flatten(view, first, first + len(picks) - 1)
    return _core.index_select(view, first, from_numpy(flat))


def _fitted(value: Tensor, shape: tuple[int, ...]) -> Tensor:
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value.squeeze(0)
    check_expands("index assignment", value.shape, shape)
    return _core.expand(value, shape)


def setitem(x: Tensor, key: Any, value: Any) -> None:
    """Overwrite the elements that `x[key]` would give."""
    value = as_tensor(value, x.dtype)
    if is_tracked(x, value):
        # The tape knows whole tensors only, so build the whole result and let `x` take over its history.
        places = getitem(arange(x.numel()).reshape(x.shape), key)
        source = _fitted(value, places.shape).flatten()
        overwrite(x, _core.scatter(x.flatten(), 0, places.flatten(), source, False).reshape(x.shape))
        return
    view, picks = _resolve(_core.detach(x), key)
    if not picks:
        _core.assign(view, _fitted(value, view.shape))
        return
    view, first, shape = _merged(view, picks)
    numpy_key: tuple[Any, ...] = (*[slice(None)] * first, *picks.values())
    raw_array(view)[numpy_key] = raw_array(_fitted(value, shape))
    nothing = _core.slice(view, 0, 0, 0, 1)
    _core.assign(nothing, nothing)  # tells the tape of the write, through the shared version counter


def overwrite(target: Tensor, value: Tensor) -> Tensor:
    """Write `value` into `target`, and return the tensor that now carries its history.

    That is `target` itself, unless it is a view `base[key]` under autograd. Then the write goes through
    the base, so that its gradients stay right, and a fresh view is returned.
    """
    trained = target.is_leaf and target.requires_grad  # the core refuses these
    if not trained and is_tracked(target, value) and hasattr(target, "_origin"):
        base, key = target._origin
        setitem(base, key, value)
        return getitem(base, key)
    _core.assign(target, value)
    return target


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The entries of a dimension that a vector of indices names."""
    if index.ndim > 1:
        raise ShapeError(
            f"index_select: the index must be a vector, got shape {index.shape} for {input.shape}"
        )
    return _core.index_select(input, dim, index.flatten())


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A copy of the windows of `size` along a dimension, `step` apart. Each lies along a new last one."""
    axis = axis_of("unfold", dimension, input.ndim)
    if not 0 <= size <= input.size(axis) or step < 1:
        raise ShapeError(f"unfold: windows of {size}, {step} apart, do not fit axis {axis} of {input.shape}")
    windows = arange(0, input.size(axis) - size + 1, step).unsqueeze(1) + arange(size)
    return index_select(input, axis, windows.flatten()).unflatten(axis, windows.shape).movedim(axis + 1, -1)


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """The elements where a broadcast bool mask is set, as a vector."""
    if mask.dtype is not _core.DType.bool:
        raise DTypeError(f"masked_select: the mask must be bool, not {mask.dtype.name}")
    return getitem(*shapes.broadcast_tensors(input, mask))


def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """For dim 1: result[i, j] = input[i, index[i, j]]."""
    return _core.gather(input, dim, index)


def _scatter(name: str, input: Tensor, dim: int, index: Tensor, src: Tensor | float, add: bool) -> Tensor:
    source = as_tensor(src, input.dtype)
    if source.ndim == 0:
        source = _core.expand(source, index.shape)
    if source.ndim != index.ndim or any(map(operator.lt, source.shape, index.shape)):
        raise ShapeError(f"{name}: a source of shape {source.shape} does not cover an index of {index.shape}")
    return _core.scatter(input, dim, index, getitem(source, tuple(map(slice, index.shape))), add)


def scatter(
    input: Tensor, dim: int, index: Tensor, src: Tensor | float | None = None, *, value: float | None = None
) -> Tensor:
    """A copy in which, for dim 1, result[i, index[i, j]] = src[i, j], or one `value`."""
    source = value if src is None else src
    if source is None:
        raise InvalidArgumentError("scatter: give src or value")
    return _scatter("scatter", input, dim, index, source, False)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """Like `scatter`, but adds."""
    return _scatter("scatter_add", input, dim, index, src, True)


def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    """A copy with entry i of `source`, along a dimension, added to entry index[i]."""
    axis = axis_of("index_add", dim, input.ndim)
    expected = (*input.shape[:axis], index.numel(), *input.shape[axis + 1 :])
    if source.shape != expected:
        raise ShapeError(f"index_add: expected a source of shape {expected}, got {source.shape}")
    spread = index.reshape(index.numel(), *[1] * (input.ndim - axis - 1)).expand(expected)
    return _scatter("index_add", input, axis, spread, source if alpha == 1 else source * alpha, True)


@overload
def nonzero(input: Tensor, *, as_tuple: Literal[False] = False) -> Tensor: ...
@overload
def nonzero(input: Tensor, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
    """The indices of the non-zero elements: a row for each, or a vector for each dimension."""
    rows = tensor(np.argwhere(readable_array(input)))
    return rows.unbind(1) if as_tuple else rows


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each non-negative integer occurs in a vector, or the sum of its weights."""
    size = max(minlength, int(input.max()) + 1 if input.numel() else 0)
    amounts = input.new_ones(input.shape).long() if weights is None else weights
    return _scatter("bincount", amounts.new_zeros(size), 0, input, amounts, True)
