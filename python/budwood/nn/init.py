"""Filling parameters in place, without gradients, by PyTorch's rules."""

import math
from statistics import NormalDist
from typing import Literal

import numpy as np

from budwood import exports
from budwood.checks import one_of
from budwood.errors import InvalidArgumentError, ShapeError
from budwood.tensors import Generator, Tensor, eye, rand, randn

__all__ = [
    "calculate_gain",
    "constant_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_GAINS = {
    "linear": 1.0,
    "conv1d": 1.0,
    "conv2d": 1.0,
    "sigmoid": 1.0,
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 0.75,
}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps a signal's variance through an activation. `param` is a leaky ReLU's slope."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    return _GAINS[one_of("nonlinearity", nonlinearity, (*_GAINS, "leaky_relu"))]


def _filled(tensor: Tensor, values: object) -> Tensor:
    tensor.detach().copy_(values)
    return tensor


def constant_(tensor: Tensor, val: float) -> Tensor:
    """One value."""
    return _filled(tensor, val)


def zeros_(tensor: Tensor) -> Tensor:
    """Zeros."""
    return _filled(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Ones."""
    return _filled(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    """The identity matrix."""
    if tensor.ndim != 2:
        raise ShapeError(f"eye_: expected a matrix, got shape {tensor.shape}")
    return _filled(tensor, eye(*tensor.shape))


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Uniform between `a` and `b`."""
    tensor.detach().uniform_(a, b, generator=generator)
    return tensor


def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Normal."""
    tensor.detach().normal_(mean, std, generator=generator)
    return tensor


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Normal, restricted to the values between `a` and `b`."""
    if not (a < b and std > 0):
        raise InvalidArgumentError(f"trunc_normal_: needs a < b and std > 0, got a={a}, b={b}, std={std}")
    values = (randn(tensor.shape, generator=generator) * std + mean).numpy()
    outside = (values < a) | (values > b)
    # Only the draws that fell outside take the slow, exact route through the inverse distribution function.
    normal = NormalDist(mean, std)
    low, high = normal.cdf(a), normal.cdf(b)
    draws = rand(int(outside.sum()), generator=generator).numpy().astype(np.float64)
    values[outside] = list(map(normal.inv_cdf, np.clip(low + (high - low) * draws, 1e-300, 1 - 1e-16)))
    return _filled(tensor, values.clip(a, b))


def _fans(tensor: Tensor) -> tuple[int, int]:
    if tensor.ndim < 2:
        raise ShapeError(f"fan-in and fan-out need at least 2 dimensions, got shape {tensor.shape}")
    outputs, inputs, *kernel = tensor.shape
    return max(inputs * math.prod(kernel), 1), max(outputs * math.prod(kernel), 1)


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Uniform, with variance 2 gain² / (fan_in + fan_out)."""
    bound = gain * math.sqrt(6 / sum(_fans(tensor)))
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal, with variance 2 gain² / (fan_in + fan_out)."""
    return normal_(tensor, 0.0, gain * math.sqrt(2 / sum(_fans(tensor))), generator)


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    one_of("mode", mode, ("fan_in", "fan_out"))
    return calculate_gain(nonlinearity, a) / math.sqrt(_fans(tensor)[mode == "fan_out"])


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: Literal["fan_in", "fan_out"] = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Uniform, with variance gain² / fan."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: Literal["fan_in", "fan_out"] = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Normal, with variance gain² / fan."""
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def orthogonal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Orthonormal rows or columns, whichever are fewer, times `gain`."""
    columns, _ = _fans(tensor)
    rows = tensor.shape[0]
    q, r = np.linalg.qr(randn(max(rows, columns), min(rows, columns), generator=generator).numpy())
    q = q * np.sign(np.diagonal(r)) * gain  # the signs make the draw uniform
    return _filled(tensor, (q if rows >= columns else q.T).reshape(tensor.shape))


exports.publish(globals())
