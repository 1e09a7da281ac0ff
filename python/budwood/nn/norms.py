"""Normalisation layers."""

from collections.abc import Sequence
from typing import ClassVar

from budwood.errors import InvalidArgumentError, ShapeError
from budwood.nn import functional
from budwood.nn.module import Module
from budwood.nn.parameter import Parameter
from budwood.tensors import Tensor, full, ones, tensor, zeros
from budwood.tensors.arguments import integers


class LayerNorm(Module):
    """Gives the last dimensions mean 0 and variance 1, then scales and shifts them."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape = tuple(integers("LayerNorm", (normalized_shape,)))
        self.eps = eps
        self.weight = Parameter(ones(self.normalized_shape)) if elementwise_affine else None
        self.bias = Parameter(zeros(self.normalized_shape)) if elementwise_affine and bias else None

    def forward(self, input: Tensor) -> Tensor:
        """Normalise [..., *normalized_shape]."""
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        """The shape and epsilon."""
        return f"{self.normalized_shape}, eps={self.eps}"


class RMSNorm(Module):
    """Gives the last dimensions a mean square of 1, then scales them by offset + weight, at first 1."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        offset: float = 0.0,
    ) -> None:
        self.normalized_shape = tuple(integers("RMSNorm", (normalized_shape,)))
        self.eps = eps
        self.offset = offset
        self.weight = Parameter(full(self.normalized_shape, 1.0 - offset)) if elementwise_affine else None

    def forward(self, input: Tensor) -> Tensor:
        """Normalise [..., *normalized_shape]."""
        return functional.rms_norm(input, self.normalized_shape, self.weight, self.eps, self.offset)

    def extra_repr(self) -> str:
        """The shape, epsilon and offset."""
        return f"{self.normalized_shape}, eps={self.eps}, offset={self.offset}"


class GroupNorm(Module):
    """Normalises each group of channels of each item, then scales and shifts each channel."""

    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise InvalidArgumentError(f"{num_channels} channels do not divide into {num_groups} groups")
        self.num_groups = num_groups
        self.num_channels = num_channels
        self.eps = eps
        self.weight = Parameter(ones(num_channels)) if affine else None
        self.bias = Parameter(zeros(num_channels)) if affine else None

    def forward(self, input: Tensor) -> Tensor:
        """Normalise [batch, num_channels, ...]."""
        return functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        """The groups, channels and epsilon."""
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}"


class _BatchNorm(Module):
    _ndim: ClassVar[int | None] = None

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        self.track_running_stats = track_running_stats
        self.weight = Parameter(ones(num_features)) if affine else None
        self.bias = Parameter(zeros(num_features)) if affine else None
        self.register_buffer("running_mean", zeros(num_features) if track_running_stats else None)
        self.register_buffer("running_var", ones(num_features) if track_running_stats else None)
        self.register_buffer("num_batches_tracked", tensor(0) if track_running_stats else None)

    def forward(self, input: Tensor) -> Tensor:
        """Normalise each channel over the batch in training, and by its running statistics afterwards."""
        if self._ndim and input.ndim != self._ndim:
            raise ShapeError(f"{type(self).__name__}: expected {self._ndim} dimensions, got {input.shape}")
        if self.running_mean is None or (self.training and not self.track_running_stats):
            return functional.batch_norm(input, None, None, self.weight, self.bias, True, eps=self.eps)
        momentum = 1 / (int(self.num_batches_tracked) + 1) if self.momentum is None else self.momentum
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        output = functional.batch_norm(input, *tensors, self.training, momentum, self.eps)
        if self.training:
            self.num_batches_tracked.add_(1)
        return output

    def extra_repr(self) -> str:
        """The channels, epsilon and momentum."""
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}"


class BatchNorm1d(_BatchNorm):
    """Batch normalisation of [batch, num_features] or [batch, num_features, length]."""


class BatchNorm2d(_BatchNorm):
    """Batch normalisation of [batch, num_features, height, width]."""

    _ndim = 4


class BatchNorm3d(_BatchNorm):
    """Batch normalisation of [batch, num_features, depth, height, width]."""

    _ndim = 5
