"""Convolution, and the patches under a sliding kernel. A sequence is computed as an image of one row."""

import functools
import math
from collections.abc import Callable
from typing import Concatenate, Literal, ParamSpec, TypeAlias, TypeVar

from budwood import _core
from budwood.errors import InvalidArgumentError, ShapeError
from budwood.nn.functional.layers import pad
from budwood.tensors import Tensor, arange
from budwood.tensors.arguments import Sizes, per_axis

Padding: TypeAlias = Sizes | Literal["same", "valid"]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def with_axes(
    function: Callable[Concatenate[int, _Arguments], _Result], axes: int
) -> Callable[_Arguments, _Result]:
    """The 1d or 2d form of a function whose first argument is the number of spatial axes."""
    form = functools.partial(function, axes)
    vars(form).update(__name__=f"{function.__name__}{axes}d", __doc__=function.__doc__)
    return form


def check_spatial(name: str, input: Tensor, axes: int) -> None:
    """Insist on channels and so many spatial axes, with or without a batch."""
    if input.ndim not in (axes + 1, axes + 2):
        layout = "channels, length" if axes == 1 else "channels, height, width"
        raise ShapeError(f"{name}: expected [batch, {layout}] or [{layout}], got shape {input.shape}")


def margins(
    padding: Padding, kernel: tuple[int, ...], stride: tuple[int, ...], dilation: tuple[int, ...]
) -> list[tuple[int, int]]:
    """The padding before and after each axis."""
    if not isinstance(padding, str):
        return [(size, size) for size in per_axis("padding", padding, len(kernel), least=0)]
    if padding not in ("same", "valid"):
        raise InvalidArgumentError(f"padding must be 'same', 'valid' or integers, not {padding!r}")
    if padding == "same" and max(stride) > 1:
        raise InvalidArgumentError(f"padding='same' needs a stride of 1, not {stride}")
    totals = [(size - 1) * step * (padding == "same") for size, step in zip(kernel, dilation, strict=True)]
    return [(total // 2, total - total // 2) for total in totals]


def conv(
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
) -> Tensor:
    """Slide a weight [outputs, channels / groups, *kernel] over [batch, channels, *spatial axes]."""
    check_spatial(f"conv{axes}d", input, axes)
    if weight.ndim != axes + 2:
        raise ShapeError(f"conv{axes}d: the weight needs {axes + 2} dimensions, got shape {weight.shape}")
    stride, dilation = per_axis("stride", stride, axes), per_axis("dilation", dilation, axes)
    sides = margins(padding, weight.shape[2:], stride, dilation)
    if padding_mode != "zeros" or any(before != after for before, after in sides):
        mode = "constant" if padding_mode == "zeros" else padding_mode
        input, sides = pad(input, [size for pair in sides[::-1] for size in pair], mode), [(0, 0)] * axes
    batched = input.ndim == axes + 2
    x = input if batched else input.unsqueeze(0)
    if axes == 1:
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
        stride, dilation, sides = (1, *stride), (1, *dilation), [(0, 0), *sides]
    settings = (stride[0], stride[1]), (sides[0][0], sides[1][0]), (dilation[0], dilation[1])
    y = _core.convolve(x, weight, bias, *settings, groups)
    y = y.squeeze(2) if axes == 1 else y
    return y if batched else y.squeeze(0)


conv1d, conv2d = with_axes(conv, 1), with_axes(conv, 2)


def _patch_pixels(name: str, plane: list[int], kernel_size: Sizes, dilation: Sizes, stride: Sizes) -> Tensor:
    """[taps, places]: the pixel of a flattened plane that lies under each tap of the kernel at each place."""
    settings = per_axis("kernel_size", kernel_size, 2), per_axis("dilation", dilation, 2)
    along = []
    for size, taps, gap, step in zip(plane, *settings, per_axis("stride", stride, 2), strict=True):
        if (taps - 1) * gap >= size:
            raise ShapeError(f"{name}: a kernel of {kernel_size} is larger than the padded input of {plane}")
        along.append(arange(taps).unsqueeze(1) * gap + arange(0, size - (taps - 1) * gap, step))
    rows, columns = along
    return (rows[:, None, :, None] * plane[1] + columns[:, None]).flatten(2).flatten(0, 1)


def unfold(
    input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """The patches of [batch, channels, height, width], as [batch, channels * taps, places]."""
    check_spatial("unfold", input, 2)
    top, left = per_axis("padding", padding, 2, least=0)
    padded = pad(input, (left, left, top, top)) if top or left else input
    pixels = _patch_pixels("unfold", list(padded.shape[-2:]), kernel_size, dilation, stride)
    return padded.flatten(-2).index_select(-1, pixels.flatten()).unflatten(-1, pixels.shape).flatten(-3, -2)


def fold(
    input: Tensor,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Tensor:
    """Put `unfold`'s patches back, adding where they overlap."""
    (height, width), (top, left) = per_axis("output_size", output_size, 2), per_axis("padding", padding, 2, 0)
    plane = [height + 2 * top, width + 2 * left]
    pixels = _patch_pixels("fold", plane, kernel_size, dilation, stride)
    taps, places = pixels.shape
    if input.ndim not in (2, 3) or input.shape[-2] % taps or input.shape[-1] != places:
        raise ShapeError(f"fold: expected [batch, channels * {taps}, {places}], got shape {input.shape}")
    patches = input.unflatten(-2, (input.shape[-2] // taps, taps)).flatten(-2)
    sums = input.new_zeros((*patches.shape[:-1], math.prod(plane))).index_add(-1, pixels.flatten(), patches)
    return sums.unflatten(-1, plane)[..., top : top + height, left : left + width].contiguous()
