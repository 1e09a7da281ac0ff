"""Normalisation layers."""

from collections.abc import Sequence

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


class BatchNorm1d(Module):
    """Normalises each channel over the batch in training, and by its running statistics afterwards."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float | None = 0.1, affine: bool = True
    ) -> None:
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        self.weight = Parameter(ones(num_features)) if affine else None
        self.bias = Parameter(zeros(num_features)) if affine else None
        self.register_buffer("running_mean", zeros(num_features))
        self.register_buffer("running_var", ones(num_features))
        self.register_buffer("num_batches_tracked", tensor(0))

    def forward(self, input: Tensor) -> Tensor:
        """Normalise [batch, num_features] or [batch, num_features, length]."""
        momentum = 1 / (int(self.num_batches_tracked) + 1) if self.momentum is None else self.momentum
        output = functional.batch_norm(
            input,
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            self.training,
            momentum,
            self.eps,
        )
        if self.training:
            self.num_batches_tracked.add_(1)
        return output

    def extra_repr(self) -> str:
        """The channels, epsilon and momentum."""
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}"
