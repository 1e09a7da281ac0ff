"""Convolutional layers."""

import math
from typing import ClassVar

from budwood.checks import whole_number
from budwood.errors import InvalidArgumentError
from budwood.nn import functional, init
from budwood.nn.activations import Weightless
from budwood.nn.functional.convolution import Padding, convolve, margins
from budwood.nn.module import Module
from budwood.nn.parameter import Parameter
from budwood.tensors import DType, Tensor, empty
from budwood.tensors.arguments import Sizes, per_axis

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class _Conv(Module):
    _axes: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: object = None,
        dtype: DType | None = None,
    ) -> None:
        self.in_channels = whole_number("in_channels", in_channels, least=1)
        self.out_channels = whole_number("out_channels", out_channels, least=1)
        self.groups = whole_number("groups", groups, least=1)
        if in_channels % groups or out_channels % groups:
            raise InvalidArgumentError(
                f"{in_channels} and {out_channels} channels do not both divide into {groups} groups"
            )
        if padding_mode not in _PADDING_MODES:
            raise InvalidArgumentError(f"padding_mode must be one of {_PADDING_MODES}, not {padding_mode!r}")
        self.kernel_size = per_axis("kernel_size", kernel_size, self._axes)
        self.stride = per_axis("stride", stride, self._axes)
        self.dilation = per_axis("dilation", dilation, self._axes)
        sides = margins(padding, self.kernel_size, self.stride, self.dilation)
        self.padding: Padding = padding if isinstance(padding, str) else tuple(size for size, _ in sides)
        self.padding_mode = padding_mode
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight = Parameter(empty(shape, dtype=dtype, device=device))
        self.bias = Parameter(empty(out_channels, dtype=dtype)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and bias uniformly within 1 / sqrt(the inputs of one output)."""
        bound = math.prod(self.weight.shape[1:]) ** -0.5
        for parameter in self.parameters(recurse=False):
            init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        """Map [batch, in_channels, ...] to [batch, out_channels, ...]. The batch is optional."""
        settings = self.stride, self.padding, self.dilation, self.groups, self.padding_mode
        return convolve(self._axes, input, self.weight, self.bias, *settings)

    def extra_repr(self) -> str:
        """The sizes."""
        names = ("kernel_size", "stride", "padding", "dilation", "groups")
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {settings}, bias={self.bias is not None}"


class Conv1d(_Conv):
    """Convolution of sequences [batch, channels, length]."""

    _axes = 1


class Conv2d(_Conv):
    """Convolution of images [batch, channels, height, width]."""

    _axes = 2


class Unfold(Weightless):
    """Lays out the patches under a sliding kernel as columns."""

    def __init__(
        self, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
    ) -> None:
        self.kernel_size = kernel_size
        self.dilation = dilation
        self.padding = padding
        self.stride = stride

    def forward(self, input: Tensor) -> Tensor:
        """Map [batch, channels, height, width] to [batch, channels * taps, places]."""
        return functional.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(Weightless):
    """Puts `Unfold`'s patches back, adding where they overlap."""

    def __init__(
        self,
        output_size: Sizes,
        kernel_size: Sizes,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        stride: Sizes = 1,
    ) -> None:
        self.output_size = output_size
        self.kernel_size = kernel_size
        self.dilation = dilation
        self.padding = padding
        self.stride = stride

    def forward(self, input: Tensor) -> Tensor:
        """Map [batch, channels * taps, places] to [batch, channels, *output_size]."""
        settings = self.kernel_size, self.dilation, self.padding, self.stride
        return functional.fold(input, self.output_size, *settings)
