"""Activation functions."""

from typing import Literal

from budwood import _core
from budwood._core import Unary
from budwood.checks import one_of
from budwood.errors import ShapeError
from budwood.tensors import Tensor, where
from budwood.tensors.in_place import in_place

_RELU, _SILU = Unary.relu, Unary.silu
_GELUS = {"none": Unary.gelu, "tanh": Unary.gelu_tanh}


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(x, 0)."""
    return input.relu_() if inplace else _core.unary(_RELU, input)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x where it is positive, else x times the slope."""
    if inplace:
        return in_place(leaky_relu)(input, negative_slope)
    return where(input > 0, input, input * negative_slope)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x where it is positive, else alpha * (exp(x) - 1)."""
    if inplace:
        return in_place(elu)(input, alpha)
    return where(input > 0, input, input.clamp(max=0).expm1() * alpha)


def gelu(input: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """x times the normal distribution function of x, or its tanh approximation."""
    return _core.unary(_GELUS[one_of("approximate", approximate, _GELUS)], input)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """x * sigmoid(x)."""
    return in_place(silu)(input) if inplace else _core.unary(_SILU, input)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta * x)) / beta, taken as x where beta * x is above the threshold."""
    scaled = input * beta
    return where(scaled > threshold, input, _core.unary(Unary.softplus, scaled) / beta)


def logsigmoid(input: Tensor) -> Tensor:
    """log(sigmoid(x)), computed stably."""
    return -_core.unary(Unary.softplus, -input)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """x * tanh(softplus(x))."""
    return in_place(mish)(input) if inplace else input * _core.unary(Unary.softplus, input).tanh()


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half of a dimension times the sigmoid of the second."""
    if input.size(dim) % 2:
        raise ShapeError(f"glu: dimension {dim} of shape {input.shape} is odd")
    value, gate = input.chunk(2, dim)
    return value * gate.sigmoid()
