"""Convolutional layers."""

import math
from typing import ClassVar

from budwood.checks import one_of, whole_number
from budwood.errors import InvalidArgumentError
from budwood.nn import functional, init
from budwood.nn.functional.convolution import Padding, conv, margins
from budwood.nn.module import Module
from budwood.nn.parameter import Parameter
from budwood.nn.stateless import Stateless, calling
from budwood.tensors import DType, Tensor, empty
from budwood.tensors.arguments import Sizes, per_axis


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
        self.kernel_size = per_axis("kernel_size", kernel_size, self._axes)
        self.stride = per_axis("stride", stride, self._axes)
        self.dilation = per_axis("dilation", dilation, self._axes)
        sides = margins(padding, self.kernel_size, self.stride, self.dilation)
        self.padding: Padding = padding if isinstance(padding, str) else tuple(size for size, _ in sides)
        self.padding_mode = one_of(
            "padding_mode", padding_mode, ("zeros", "reflect", "replicate", "circular")
        )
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
        return conv(self._axes, input, self.weight, self.bias, *settings)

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


@calling(functional.unfold)
class Unfold(Stateless):
    """Lays out the patches under a sliding kernel as [batch, channels * taps, places]."""

    kernel_size: Sizes
    dilation: Sizes = 1
    padding: Sizes = 0
    stride: Sizes = 1


@calling(functional.fold)
class Fold(Stateless):
    """Puts `Unfold`'s patches back, adding where they overlap."""

    output_size: Sizes
    kernel_size: Sizes
    dilation: Sizes = 1
    padding: Sizes = 0
    stride: Sizes = 1
