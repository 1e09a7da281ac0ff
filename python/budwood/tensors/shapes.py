"""Rearranging, splitting and joining. The results are views wherever PyTorch's are."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from budwood import _core
from budwood.errors import DTypeError, InvalidArgumentError, OutOfRangeError, ShapeError
from budwood.tensors.arguments import (
    Dims,
    Sizes,
    axes_of,
    axis_of,
    broadcast_shape,
    either_way,
    integers,
    numpy_keywords,
    unpacked,
)
from budwood.tensors.creation import arange, as_tensor
from budwood.tensors.interop import from_numpy, raw_array

if TYPE_CHECKING:
    from budwood.tensors.core import Tensor


def numel(input: Tensor) -> int:
    """The number of elements."""
    return math.prod(input.shape)


def reshape(input: Tensor, *sizes: Sizes, shape: Sizes | None = None) -> Tensor:
    """The same elements in another shape, where one size may be -1. It copies only if it must."""
    return _core.reshape(input, either_way("reshape", sizes, shape))


def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    """The same elements in `other`'s shape."""
    return _core.reshape(input, other.shape)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the dimensions from `start_dim` to `end_dim`, both included."""
    shape = input.shape
    start, end = axis_of("flatten", start_dim, len(shape)), axis_of("flatten", end_dim, len(shape)) + 1
    if start >= end:
        raise InvalidArgumentError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    return _core.reshape(input, (*shape[:start], math.prod(shape[start:end]), *shape[end:]))


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Split one dimension into several, of which one may be -1."""
    shape = input.shape
    axis = axis_of("unflatten", dim, len(shape))
    known = math.prod(size for size in sizes if size != -1)
    parts = [shape[axis] // (known or 1) if size == -1 else size for size in sizes]
    if math.prod(parts) != shape[axis]:
        raise ShapeError(f"unflatten: dimension {dim} of shape {shape} does not split into {tuple(sizes)}")
    return _core.reshape(input, (*shape[:axis], *parts, *shape[axis + 1 :]))


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Insert a dimension of size 1."""
    shape = input.shape
    axis = axis_of("unsqueeze", dim, len(shape) + 1)
    return _core.reshape(input, (*shape[:axis], 1, *shape[axis:]))


@numpy_keywords
def squeeze(input: Tensor, dim: Dims = None) -> Tensor:
    """Drop the dimensions of size 1: all of them, or those among `dim`."""
    axes = axes_of("squeeze", dim, input.ndim)
    return _core.reshape(
        input, [size for axis, size in enumerate(input.shape) if size != 1 or axis not in axes]
    )


def permute(input: Tensor, *order: Sizes, dims: Sizes | None = None) -> Tensor:
    """Reorder the dimensions."""
    return _core.permute(input, either_way("permute", order, dims))


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swap two dimensions."""
    order = list(range(len(input.shape)))
    first, second = axis_of("transpose", dim0, len(order)), axis_of("transpose", dim1, len(order))
    if order:
        order[first], order[second] = second, first
    return _core.permute(input, order)


def t(input: Tensor) -> Tensor:
    """The transpose of a matrix. Vectors and scalars stay as they are."""
    if input.ndim > 2:
        raise ShapeError(f"t: expected at most 2 dimensions, got shape {input.shape}; use transpose")
    return transpose(input, 0, -1)


def movedim(input: Tensor, source: Sizes, destination: Sizes) -> Tensor:
    """Move dimensions to new places; the others keep their order."""
    sources, places = axes_of("movedim", source, input.ndim), axes_of("movedim", destination, input.ndim)
    if len(sources) != len(places):
        raise InvalidArgumentError(f"movedim: source {source} and destination {destination} differ in length")
    order = [axis for axis in range(input.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return _core.permute(input, order)


def expand(input: Tensor, *size: Sizes) -> Tensor:
    """Stretch dimensions of size 1, and add leading ones, without copying. -1 keeps a size."""
    sizes = integers("expand", size)
    for axis, old in zip(range(len(sizes) - 1, -1, -1), reversed(input.shape), strict=False):
        if sizes[axis] == -1:
            sizes[axis] = old
    return _core.expand(input, sizes)


def expand_as(input: Tensor, other: Tensor) -> Tensor:
    """Broadcast to `other`'s shape."""
    return _core.expand(input, other.shape)


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of the tensors in their common shape."""
    shape = broadcast_shape("broadcast_tensors", [tensor.shape for tensor in tensors])
    return tuple(_core.expand(tensor, shape) for tensor in tensors)


def meshgrid(*tensors: Tensor | Sequence[Tensor], indexing: Literal["ij", "xy"] = "ij") -> tuple[Tensor, ...]:
    """Coordinate grids of some vectors. "xy" swaps the first two dimensions."""
    vectors = unpacked(tensors)
    count = len(vectors)
    grids = broadcast_tensors(*(x.reshape(-1, *[1] * (count - axis - 1)) for axis, x in enumerate(vectors)))
    return tuple(transpose(grid, 0, 1) for grid in grids) if indexing == "xy" and count > 1 else grids


def clone(input: Tensor) -> Tensor:
    """A contiguous copy, through which gradients flow."""
    return _core.clone(input)


def contiguous(input: Tensor) -> Tensor:
    """The tensor itself if its elements lie in row-major order, else a copy."""
    return input if input._is_contiguous else _core.clone(input)


def _axis_and_size(name: str, input: Tensor, dim: int) -> tuple[int, int]:
    shape = input.shape
    if not shape:
        raise ShapeError(f"{name}: a tensor of shape () has no dimension to work along")
    axis = axis_of(name, dim, len(shape))
    return axis, shape[axis]


def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """`length` entries of a dimension, from `start`."""
    axis, size = _axis_and_size("narrow", input, dim)
    first = start + size if start < 0 else start
    if first < 0 or length < 0 or first + length > size:
        raise OutOfRangeError(
            f"narrow: {length} entries from {start} exceed dimension {dim} of {input.shape}"
        )
    return _core.slice(input, axis, first, first + length, 1)


def select(input: Tensor, dim: int, index: int) -> Tensor:
    """One entry of a dimension, which is dropped."""
    shape = input.shape
    axis, size = _axis_and_size("select", input, dim)
    if not -size <= index < size:
        raise OutOfRangeError(f"index {index} is out of range for dimension {dim} of shape {shape}")
    index %= size
    return _core.reshape(_core.slice(input, axis, index, index + 1, 1), shape[:axis] + shape[axis + 1 :])


def split(input: Tensor, split_size_or_sections: Sizes, dim: int = 0) -> tuple[Tensor, ...]:
    """Pieces of one size, the last perhaps shorter, or of the listed sizes."""
    axis, size = _axis_and_size("split", input, dim)
    if isinstance(split_size_or_sections, Sequence):
        sizes = list(split_size_or_sections)
    else:
        step = split_size_or_sections
        sizes = [min(step, size - start) for start in range(0, size or 1, max(step, 1))]
    if sum(sizes) != size or min(sizes, default=0) < 0:
        raise ShapeError(
            f"split: {split_size_or_sections} does not divide dimension {dim} of shape {input.shape}"
        )
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(_core.slice(input, axis, start, stop, 1) for start, stop in bounds)


def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """At most `chunks` pieces of equal size, the last perhaps shorter."""
    if chunks < 1:
        raise InvalidArgumentError(f"chunk: chunks must be positive, got {chunks}")
    _, size = _axis_and_size("chunk", input, dim)
    return split(input, -(-size // chunks) if size else [0] * chunks, dim)


def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Every entry of a dimension."""
    axis, size = _axis_and_size("unbind", input, dim)
    return tuple(select(input, axis, index) for index in range(size))


def _parts(name: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    parts = list(tensors)
    if not parts:
        raise InvalidArgumentError(f"{name}: expected at least one tensor")
    for part in parts:
        if not isinstance(part, _core.TensorBase):
            raise DTypeError(f"{name}: expected tensors, got {type(part).__name__}")
    return parts


@numpy_keywords
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along a dimension. An empty vector joins anything, so it can start an accumulation."""
    parts = _parts("cat", tensors)
    return _core.cat([part for part in parts if part.shape != (0,)] or parts, dim)


@numpy_keywords
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new dimension."""
    parts = _parts("stack", tensors)
    shape = parts[0].shape
    for part in parts:
        if part.shape != shape:
            raise ShapeError(f"stack: shapes {shape} and {part.shape} differ")
    axis = axis_of("stack", dim, len(shape) + 1)
    if axis == len(shape):
        return _core.cat([_core.reshape(part, (*shape, 1)) for part in parts], axis)
    # One reshape of the whole, in place of one for each part.
    return _core.reshape(_core.cat(parts, axis), (*shape[:axis], len(parts), *shape[axis:]))


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the first dimension, with vectors as rows."""
    return cat([part if part.ndim > 1 else part.reshape(1, -1) for part in _parts("vstack", tensors)])


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the second dimension, or vectors end to end."""
    parts = [part if part.ndim else part.reshape(1) for part in _parts("hstack", tensors)]
    return cat(parts, 1 if parts[0].ndim > 1 else 0)


def repeat(input: Tensor, *repeats: Sizes) -> Tensor:
    """Copies of the whole tensor, so many along each dimension."""
    counts = integers("repeat", repeats)
    if len(counts) < input.ndim or min(counts, default=0) < 0:
        raise ShapeError(f"repeat: shape {input.shape} cannot be repeated {tuple(counts)} times")
    pairs = list(zip(counts, (1,) * (len(counts) - input.ndim) + input.shape, strict=True))
    spaced = _core.reshape(input, [each for _, size in pairs for each in (1, size)])
    copies = _core.clone(_core.expand(spaced, [each for pair in pairs for each in pair]))
    return _core.reshape(copies, [count * size for count, size in pairs])


def tile(input: Tensor, *repeats: Sizes, dims: Sizes | None = None) -> Tensor:
    """`repeat`, with missing leading counts taken as 1."""
    counts = either_way("tile", repeats, dims)
    return repeat(input, [1] * (input.ndim - len(counts)) + counts)


def repeat_interleave(input: Tensor, repeats: Tensor | int, dim: int | None = None) -> Tensor:
    """Repeat each entry of a dimension, or of the flattened tensor, where it stands."""
    if dim is None:
        input, dim = flatten(input), 0
    axis, size = _axis_and_size("repeat_interleave", input, dim)
    counts = raw_array(as_tensor(repeats))
    if counts.shape not in ((), (1,), (size,)):
        raise ShapeError(
            f"repeat_interleave: counts {counts.shape} do not fit dimension {dim} of {input.shape}"
        )
    if counts.dtype.kind not in "iu" or (counts < 0).any():
        raise InvalidArgumentError("repeat_interleave: the counts must be integers, and not negative")
    return _core.index_select(input, axis, from_numpy(raw_array(arange(size)).repeat(counts)))


def flip(input: Tensor, *which: Sizes, dims: Sizes | None = None) -> Tensor:
    """A copy with the order of some dimensions reversed."""
    listed = either_way("flip", which, dims)
    axes = axes_of("flip", listed, input.ndim) if listed else []
    for axis in axes:
        input = _core.index_select(input, axis, arange(input.shape[axis] - 1, -1, -1))
    return input if axes else _core.clone(input)


def roll(input: Tensor, shifts: Sizes, dims: Sizes | None = None) -> Tensor:
    """Shift entries around along dimensions, or along the flattened tensor."""
    if dims is None:
        return _core.reshape(roll(flatten(input), shifts, 0), input.shape)
    steps, along = integers("roll", (shifts,)), integers("roll", (dims,))
    if len(steps) != len(along):
        raise InvalidArgumentError(f"roll: shifts {shifts} and dims {dims} differ in length")
    for step, dim in zip(steps, along, strict=True):
        axis, size = _axis_and_size("roll", input, dim)
        input = _core.index_select(input, axis, (arange(size) - step) % (size or 1))
    return input
