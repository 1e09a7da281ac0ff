"""Layers with no weights. `inplace` is accepted and has no effect: the pool reuses buffers anyway."""

from collections.abc import Sequence
from typing import Literal

from budwood.nn import functional
from budwood.nn.functional.layers import check_probability
from budwood.nn.module import Module
from budwood.tensors import Tensor


class Weightless(Module):
    """A layer whose attributes are all settings."""

    def extra_repr(self) -> str:
        """The settings."""
        settings = vars(self).items()
        return ", ".join(f"{name}={value!r}" for name, value in settings if not hasattr(Module, name))


class Identity(Weightless):
    """Passes its input on. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def forward(self, input: Tensor) -> Tensor:
        """Return the input."""
        return input


class Flatten(Weightless):
    """Merges dimensions; by default all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = start_dim
        self.end_dim = end_dim

    def forward(self, input: Tensor) -> Tensor:
        """Reshape the input."""
        return input.flatten(self.start_dim, self.end_dim)


class Unflatten(Weightless):
    """Splits one dimension into several."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim = dim
        self.unflattened_size = unflattened_size

    def forward(self, input: Tensor) -> Tensor:
        """Reshape the input."""
        return input.unflatten(self.dim, self.unflattened_size)


class Dropout(Weightless):
    """In training, zeroes each element with probability `p` and scales up the rest."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = check_probability(p)

    def forward(self, input: Tensor) -> Tensor:
        """Apply it to each element."""
        return functional.dropout(input, self.p, self.training)


class Dropout1d(Dropout):
    """Dropout of whole channels of sequences."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply it to each channel."""
        return functional.dropout1d(input, self.p, self.training)


class Dropout2d(Dropout):
    """Dropout of whole channels of images."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply it to each channel."""
        return functional.dropout2d(input, self.p, self.training)


class ReLU(Weightless):
    """max(x, 0)."""

    def __init__(self, inplace: bool = False) -> None:
        pass

    def forward(self, input: Tensor) -> Tensor:
        """Apply it to each element."""
        return functional.relu(input)


class LeakyReLU(Weightless):
    """x where it is positive, else x times the slope."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def forward(self, input: Tensor) -> Tensor:
        """Apply it to each element."""
        return functional.leaky_relu(input, self.negative_slope)


class ELU(Weightless):
    """x where it is positive, else alpha * (exp(x) - 1)."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, input: Tensor) -> Tensor:
        """Apply it to each element."""
        return functional.elu(input, self.alpha)


class GELU(Weightless):
    """x times the normal distribution function of x, or its tanh approximation."""

    def __init__(self, approximate: Literal["none", "tanh"] = "none") -> None:
        self.approximate = approximate

    def forward(self, input: Tensor) -> Tensor:
        """Apply it to each element."""
        return functional.gelu(input, self.approximate)


class SiLU(Weightless):
    """x * sigmoid(x)."""

    def __init__(self, inplace: bool = False) -> None:
        pass

    def forward(self, input: Tensor) -> Tensor:
        """Apply it to each element."""
        return functional.silu(input)


class Mish(Weightless):
    """x * tanh(softplus(x))."""

    def __init__(self, inplace: bool = False) -> None:
        pass

    def forward(self, input: Tensor) -> Tensor:
        """Apply it to each element."""
        return functional.mish(input)


class Softplus(Weightless):
    """log(1 + exp(beta * x)) / beta."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta = beta
        self.threshold = threshold

    def forward(self, input: Tensor) -> Tensor:
        """Apply it to each element."""
        return functional.softplus(input, self.beta, self.threshold)


class Sigmoid(Weightless):
    """1 / (1 + exp(-x))."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply it to each element."""
        return input.sigmoid()


class Tanh(Weightless):
    """The hyperbolic tangent."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply it to each element."""
        return input.tanh()


class Softmax(Weightless):
    """exp(x), scaled to sum to 1."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        """Apply it along `dim`."""
        return input.softmax(self.dim)


class LogSoftmax(Weightless):
    """The logarithm of the softmax."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        """Apply it along `dim`."""
        return input.log_softmax(self.dim)
