"""Putting NumPy's matrix routines on the tape."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from budwood.errors import DTypeError, InvalidArgumentError, ShapeError
from budwood.tensors import DType, Tensor, from_numpy
from budwood.tensors.autograd import Function
from budwood.tensors.interop import readable_array

Array: TypeAlias = NDArray[Any]

# A routine's outputs, and the function from a gradient for each of them to one for each input.
Differentiated: TypeAlias = tuple[Sequence[Array], Callable[..., Sequence[Array]]]


class LinAlgError(InvalidArgumentError, RuntimeError):
    """A matrix is singular, is not positive definite, or has no decomposition that converges."""


def mT(x: Array) -> Array:
    """Each matrix transposed."""
    return x.swapaxes(-1, -2)


def check_matrices(name: str, x: Tensor, *, square: bool = False) -> None:
    """Insist on floats whose last two dimensions are matrices."""
    if not isinstance(x, Tensor) or not x.is_floating_point():
        kind = x.dtype.name if isinstance(x, Tensor) else type(x).__name__
        raise DTypeError(f"linalg.{name} needs a tensor of floats, not {kind}")
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        raise ShapeError(f"linalg.{name} needs {'square ' * square}matrices, got shape {x.shape}")


def run(
    name: str, routine: Callable[..., Differentiated], *inputs: Tensor, square: bool = False
) -> tuple[Tensor, ...]:
    """The routine's outputs, in the type of the first input."""
    for number, x in enumerate(inputs):
        check_matrices(name, x, square=square and number == 0)
    return tuple(_Routine.apply(name, routine, *inputs))


def _called(name: str, function: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
    try:
        with np.errstate(all="ignore"):
            return function(*(readable_array(x).astype(np.float64) for x in tensors))
    except np.linalg.LinAlgError as error:
        raise LinAlgError(f"linalg.{name}: {str(error).lower()}") from None


def _tensors(arrays: Sequence[Array], dtype: DType) -> tuple[Tensor, ...]:
    return tuple(from_numpy(np.array(array, np.float64, order="C")).to(dtype) for array in arrays)


class _Routine(Function):
    @staticmethod
    def forward(ctx: Any, name: str, routine: Callable[..., Differentiated], *inputs: Tensor) -> Any:
        outputs, ctx.differentiate = _called(name, routine, inputs)
        ctx.name = name
        return _tensors(outputs, inputs[0].dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, *_tensors(_called(ctx.name, ctx.differentiate, gradients), DType.float32)
