"""Activations, dropout and reshaping, as layers."""

from collections.abc import Sequence
from typing import Any, Literal

from budwood import tensors
from budwood.nn import functional
from budwood.nn.functional.layers import check_probability
from budwood.nn.module import Module
from budwood.nn.stateless import Stateless, calling
from budwood.tensors import Tensor


class Identity(Module):
    """Passes its input on. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def forward(self, input: Tensor) -> Tensor:
        """Return the input."""
        return input


@calling(tensors.flatten)
class Flatten(Stateless):
    """Merges dimensions; by default all but the batch."""

    start_dim: int = 1
    end_dim: int = -1


@calling(lambda input, dim, unflattened_size: input.unflatten(dim, unflattened_size))
class Unflatten(Stateless):
    """Splits one dimension into several."""

    dim: int
    unflattened_size: Sequence[int]


@calling(functional.dropout)
class Dropout(Stateless):
    """In training, zeroes each element with probability `p` and scales up the rest."""

    p: float = 0.5
    inplace: bool = False

    def __post_init__(self) -> None:
        check_probability(self.p)

    def forward(self, input: Tensor) -> Any:
        """Drop values, in training mode."""
        return type(self)._function(input, self.p, self.training)


@calling(functional.dropout1d)
class Dropout1d(Dropout):
    """Dropout of whole channels of sequences."""


@calling(functional.dropout2d)
class Dropout2d(Dropout):
    """Dropout of whole channels of images."""


@calling(functional.relu)
class ReLU(Stateless):
    """max(x, 0)."""

    inplace: bool = False


@calling(functional.leaky_relu)
class LeakyReLU(Stateless):
    """x where it is positive, else x times the slope."""

    negative_slope: float = 0.01
    inplace: bool = False


@calling(functional.elu)
class ELU(Stateless):
    """x where it is positive, else alpha * (exp(x) - 1)."""

    alpha: float = 1.0
    inplace: bool = False


@calling(functional.gelu)
class GELU(Stateless):
    """x times the normal distribution function of x, or its tanh approximation."""

    approximate: Literal["none", "tanh"] = "none"


@calling(functional.silu)
class SiLU(Stateless):
    """x * sigmoid(x)."""

    inplace: bool = False


@calling(functional.mish)
class Mish(Stateless):
    """x * tanh(softplus(x))."""

    inplace: bool = False


@calling(functional.glu)
class GLU(Stateless):
    """The first half of a dimension times the sigmoid of the second."""

    dim: int = -1


@calling(functional.softplus)
class Softplus(Stateless):
    """log(1 + exp(beta * x)) / beta."""

    beta: float = 1.0
    threshold: float = 20.0


@calling(functional.sigmoid)
class Sigmoid(Stateless):
    """1 / (1 + exp(-x))."""


@calling(functional.logsigmoid)
class LogSigmoid(Stateless):
    """The logarithm of the sigmoid."""


@calling(functional.tanh)
class Tanh(Stateless):
    """The hyperbolic tangent."""


@calling(functional.softmax)
class Softmax(Stateless):
    """exp(x), scaled to sum to 1 along `dim`."""

    dim: int = -1


@calling(functional.log_softmax)
class LogSoftmax(Stateless):
    """The logarithm of the softmax."""

    dim: int = -1
