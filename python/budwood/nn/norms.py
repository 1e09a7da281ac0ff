"""Normalisation layers."""

from collections.abc import Sequence
from typing import ClassVar

from budwood.errors import InvalidArgumentError, ShapeError
from budwood.nn import functional, init
from budwood.nn.module import Module
from budwood.nn.parameter import Parameter
from budwood.tensors import DType, Tensor, ones, tensor, zeros
from budwood.tensors.arguments import Sizes, integers


class _Norm(Module):
    """Normalises, then may scale by `weight` and shift by `bias`."""

    def _add_affine(
        self, shape: Sizes, weight: bool, bias: bool, device: object, dtype: DType | None
    ) -> None:
        self.weight = Parameter(ones(shape, device=device, dtype=dtype)) if weight else None
        self.bias = Parameter(zeros(shape, dtype=dtype)) if weight and bias else None

    def reset_parameters(self) -> None:
        """Scale by one, and shift by zero."""
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)


class LayerNorm(_Norm):
    """Gives the last dimensions mean 0 and variance 1, then scales and shifts them."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: object = None,
        dtype: DType | None = None,
    ) -> None:
        self.normalized_shape = tuple(integers("LayerNorm", (normalized_shape,)))
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self._add_affine(self.normalized_shape, elementwise_affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        """Normalise [..., *normalized_shape]."""
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        """The shape and epsilon."""
        return f"{self.normalized_shape}, eps={self.eps}"


class RMSNorm(_Norm):
    """Gives the last dimensions a mean square of 1, then scales them by offset + weight, at first 1."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: object = None,
        dtype: DType | None = None,
        *,
        offset: float = 0.0,
    ) -> None:
        self.normalized_shape = tuple(integers("RMSNorm", (normalized_shape,)))
        self.eps = eps
        self.offset = offset
        self.elementwise_affine = elementwise_affine
        self._add_affine(self.normalized_shape, elementwise_affine, False, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Scale by one."""
        if self.weight is not None:
            init.constant_(self.weight, 1.0 - self.offset)

    def forward(self, input: Tensor) -> Tensor:
        """Normalise [..., *normalized_shape]."""
        return functional.rms_norm(input, self.normalized_shape, self.weight, self.eps, self.offset)

    def extra_repr(self) -> str:
        """The shape, epsilon and offset."""
        return f"{self.normalized_shape}, eps={self.eps}, offset={self.offset}"


class GroupNorm(_Norm):
    """Normalises each group of channels of each item, then scales and shifts each channel."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: object = None,
        dtype: DType | None = None,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise InvalidArgumentError(f"{num_channels} channels do not divide into {num_groups} groups")
        self.num_groups = num_groups
        self.num_channels = num_channels
        self.eps = eps
        self.affine = affine
        self._add_affine(num_channels, affine, True, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        """Normalise [batch, num_channels, ...]."""
        return functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        """The groups, channels and epsilon."""
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}"


class _BatchNorm(_Norm):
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
        device: object = None,
        dtype: DType | None = None,
    ) -> None:
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        self.track_running_stats = track_running_stats
        self.affine = affine
        self._add_affine(num_features, affine, True, device, dtype)
        start = {
            "running_mean": zeros(num_features, dtype=dtype),
            "running_var": ones(num_features, dtype=dtype),
            "num_batches_tracked": tensor(0),
        }
        for name, value in start.items():
            self.register_buffer(name, value if track_running_stats else None)

    def reset_running_stats(self) -> None:
        """Forget the batches seen so far."""
        if self.running_mean is not None:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        """Also reset the running statistics."""
        super().reset_parameters()
        self.reset_running_stats()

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
