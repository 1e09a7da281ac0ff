"""Pooling layers, of [batch, channels, length] or [batch, channels, height, width]."""

from dataclasses import dataclass

from budwood.nn import functional
from budwood.nn.functional.pooling import OutputSize
from budwood.nn.stateless import Stateless, calling
from budwood.tensors.arguments import Sizes


@dataclass(eq=False, repr=False)
class _Pool(Stateless):
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0

    def __post_init__(self) -> None:
        if self.stride is None:
            self.stride = self.kernel_size


@dataclass(eq=False, repr=False)
class _MaxPool(_Pool):
    dilation: Sizes = 1
    return_indices: bool = False
    ceil_mode: bool = False


@dataclass(eq=False, repr=False)
class _AvgPool(_Pool):
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None


@calling(functional.max_pool1d)
class MaxPool1d(_MaxPool):
    """The greatest value in each window of sequences."""


@calling(functional.max_pool2d)
class MaxPool2d(_MaxPool):
    """The greatest value in each window of images."""


@calling(functional.avg_pool1d)
class AvgPool1d(_AvgPool):
    """The mean of each window of sequences."""


@calling(functional.avg_pool2d)
class AvgPool2d(_AvgPool):
    """The mean of each window of images."""


@calling(functional.adaptive_max_pool1d)
class AdaptiveMaxPool1d(Stateless):
    """Max pooling of sequences to a given size."""

    output_size: OutputSize
    return_indices: bool = False


@calling(functional.adaptive_max_pool2d)
class AdaptiveMaxPool2d(Stateless):
    """Max pooling of images to a given size."""

    output_size: OutputSize
    return_indices: bool = False


@calling(functional.adaptive_avg_pool1d)
class AdaptiveAvgPool1d(Stateless):
    """Average pooling of sequences to a given size."""

    output_size: OutputSize


@calling(functional.adaptive_avg_pool2d)
class AdaptiveAvgPool2d(Stateless):
    """Average pooling of images to a given size."""

    output_size: OutputSize
