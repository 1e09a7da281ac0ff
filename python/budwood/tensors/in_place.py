"""The methods that change a tensor: each computes a result and writes it over the tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

from budwood import _core
from budwood._core import DType
from budwood.errors import DTypeError, ShapeError
from budwood.tensors.arguments import check_expands
from budwood.tensors.creation import as_tensor
from budwood.tensors.grad_mode import is_tracked
from budwood.tensors.indexing import overwrite
from budwood.tensors.random import Generator, bernoulli, rand, randn

if TYPE_CHECKING:
    from budwood.tensors.core import Tensor

_Arguments = ParamSpec("_Arguments")


def _kind(dtype: DType) -> int:
    """Bools, integers and floats in the order in which each can hold the one before."""
    return 2 if dtype.is_floating_point else int(dtype is not DType.bool)


def in_place(
    function: Callable[Concatenate[Tensor, _Arguments], Tensor],
) -> Callable[Concatenate[Tensor, _Arguments], Tensor]:
    """The method `name_` of the function `name`."""
    name = f"{function.__name__}_"
    compute: Callable[..., Tensor] = function

    def method(self: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        old = self
        if is_tracked(self, *args, *kwargs.values()):
            # Backward may need the values that are about to be overwritten.
            old = _core.clone(self)
            args = tuple(old if argument is self else argument for argument in args)
        result = compute(old, *args, **kwargs)
        if result.shape != self.shape:
            raise ShapeError(f"{name}: a result of shape {result.shape} does not fit in shape {self.shape}")
        if result.dtype is not self.dtype and _kind(result.dtype) > _kind(self.dtype):
            raise DTypeError(f"{name}: a {result.dtype.name} result does not fit in {self.dtype.name}")
        return overwrite(self, result)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"`{function.__name__}`, in place."
    return method


def copy_(self: Tensor, src: Any, non_blocking: bool = False) -> Tensor:
    """Take the values of `src`, broadcast and cast."""
    value = as_tensor(src, self.dtype)
    check_expands("copy_", value.shape, self.shape)
    return overwrite(self, value)


def fill_(self: Tensor, value: Tensor | float) -> Tensor:
    """Set every element to one value."""
    return copy_(self, value)


def zero_(self: Tensor) -> Tensor:
    """Set every element to zero."""
    return copy_(self, 0)


def uniform_(self: Tensor, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with values drawn uniformly between `a` and `b`."""
    return copy_(self, rand(self.shape, generator=generator) * (b - a) + a)


def normal_(
    self: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with values drawn from a normal distribution."""
    return copy_(self, randn(self.shape, generator=generator) * std + mean)


def bernoulli_(self: Tensor, p: Tensor | float = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fill with ones, each with probability `p`, and zeros."""
    return copy_(self, bernoulli(as_tensor(p).expand(self.shape), generator=generator))
