"""Reading the axes, sizes and shapes that tensor functions are given."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

from budwood.errors import DTypeError, InvalidArgumentError, OutOfRangeError, ShapeError

Dims: TypeAlias = int | Sequence[int] | None
Sizes: TypeAlias = int | Sequence[int]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def numpy_keywords(function: _Function) -> _Function:
    """Accept NumPy's `axis` and `keepdims` for `dim` and `keepdim`, as PyTorch does."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for theirs, ours in _NUMPY_KEYWORDS.items():
            if theirs in kwargs and ours not in kwargs:
                kwargs[ours] = kwargs.pop(theirs)
        return function(*args, **kwargs)

    return cast(_Function, call)


def axis_of(name: str, dim: int, ndim: int) -> int:
    """`dim` counted from the front. As in PyTorch, a scalar answers to 0 and -1."""
    count = ndim or 1
    if not -count <= dim < count:
        raise OutOfRangeError(f"{name}: dimension {dim} is out of range for {ndim} dimensions")
    return operator.index(dim) % count


def axes_of(name: str, dim: Dims, ndim: int) -> list[int]:
    """The distinct axes that `dim` lists; all of them if it lists none."""
    if dim is None:
        return list(range(ndim))
    axes = [axis_of(name, each, ndim) for each in (dim if isinstance(dim, Sequence) else (dim,))]
    if len(set(axes)) != len(axes):
        raise InvalidArgumentError(f"{name}: {dim} lists a dimension twice")
    return (axes or list(range(ndim))) if ndim else []


def unpacked(values: Sequence[Any]) -> Sequence[Any]:
    """The arguments of a call written as either `f(a, b)` or `f((a, b))`."""
    return values[0] if len(values) == 1 and isinstance(values[0], (tuple, list, range)) else values


def integers(name: str, values: Sequence[Any]) -> list[int]:
    """`unpacked` arguments that must be integers."""
    values = unpacked(values)
    try:
        return list(map(operator.index, values))
    except TypeError:
        raise DTypeError(f"{name}: expected integers, got {tuple(values)}") from None


def either_way(name: str, positional: Sequence[Any], keyword: Sizes | None) -> list[int]:
    """`integers`, for a call that may also be written `f(size=(2, 3))`."""
    if keyword is None:
        return integers(name, positional)
    if positional:
        raise DTypeError(f"{name}: got both {tuple(positional)} and, by keyword, {keyword}")
    return integers(name, (keyword,))


def broadcast_shape(name: str, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """The shape that all of `shapes` broadcast to."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                listed = " and ".join(str(tuple(each)) for each in shapes)
                raise ShapeError(f"{name}: shapes {listed} do not broadcast")
    return tuple(result)


def check_expands(name: str, shape: Sequence[int], target: Sequence[int]) -> None:
    """Insist that `shape` broadcasts to exactly `target`."""
    if broadcast_shape(name, (target, shape)) != tuple(target):
        raise ShapeError(f"{name}: shape {tuple(shape)} does not broadcast to {tuple(target)}")


def per_axis(name: str, value: Sizes, axes: int, least: int = 1) -> tuple[int, ...]:
    """A setting such as a stride for each of so many axes, given once for all or for each."""
    values = integers(name, (value,))
    if len(values) not in (1, axes) or min(values) < least:
        expected = f"one or {axes} integers" if axes > 1 else "an integer"
        raise InvalidArgumentError(f"{name} must be {expected} of at least {least}, not {value!r}")
    return tuple(values * (axes // len(values)))
