"""Pooling layers."""

from collections.abc import Callable
from typing import Any

from budwood.nn import functional
from budwood.nn.activations import Weightless
from budwood.nn.functional.pooling import OutputSize
from budwood.tensors import Tensor
from budwood.tensors.arguments import Sizes


class _MaxPool(Weightless):
    _pool: Callable[..., Any]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.dilation = dilation
        self.return_indices = return_indices
        self.ceil_mode = ceil_mode

    def forward(self, input: Tensor) -> Any:
        """The maxima, and with `return_indices` their places."""
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return self._pool(input, *window, self.ceil_mode, self.return_indices)


class MaxPool1d(_MaxPool):
    """The greatest value in each window of [batch, channels, length]."""

    _pool = staticmethod(functional.max_pool1d)


class MaxPool2d(_MaxPool):
    """The greatest value in each window of [batch, channels, height, width]."""

    _pool = staticmethod(functional.max_pool2d)


class AvgPool1d(Weightless):
    """The mean of each window of [batch, channels, length]."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.ceil_mode = ceil_mode
        self.count_include_pad = count_include_pad

    def forward(self, input: Tensor) -> Tensor:
        """The means."""
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return functional.avg_pool1d(input, *window, self.count_include_pad)


class AvgPool2d(Weightless):
    """The mean of each window of [batch, channels, height, width]."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.ceil_mode = ceil_mode
        self.count_include_pad = count_include_pad
        self.divisor_override = divisor_override

    def forward(self, input: Tensor) -> Tensor:
        """The means."""
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return functional.avg_pool2d(input, *window, self.count_include_pad, self.divisor_override)


class _AdaptiveMaxPool(Weightless):
    _pool: Callable[..., Any]

    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        self.output_size = output_size
        self.return_indices = return_indices

    def forward(self, input: Tensor) -> Any:
        """The maxima, and with `return_indices` their places."""
        return self._pool(input, self.output_size, self.return_indices)


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Max pooling to a given size, of [batch, channels, length]."""

    _pool = staticmethod(functional.adaptive_max_pool1d)


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Max pooling to a given size, of [batch, channels, height, width]."""

    _pool = staticmethod(functional.adaptive_max_pool2d)


class _AdaptiveAvgPool(Weightless):
    _pool: Callable[..., Tensor]

    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = output_size

    def forward(self, input: Tensor) -> Tensor:
        """The means."""
        return self._pool(input, self.output_size)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Average pooling to a given size, of [batch, channels, length]."""

    _pool = staticmethod(functional.adaptive_avg_pool1d)


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Average pooling to a given size, of [batch, channels, height, width]."""

    _pool = staticmethod(functional.adaptive_avg_pool2d)
