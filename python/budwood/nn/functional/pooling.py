"""Pooling. This file lays out each axis's windows, and the core takes their maxima or sums."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from budwood import _core
from budwood.checks import whole_number
from budwood.errors import InvalidArgumentError, ShapeError
from budwood.nn.functional.convolution import check_spatial, with_axes
from budwood.tensors import Tensor, outer, tensor
from budwood.tensors.arguments import Sizes, per_axis

OutputSize: TypeAlias = int | Sequence[int | None]


class _Axis(NamedTuple):
    windows: list[tuple[int, int, int]]  # start, stop and step, within the input
    padded_sizes: list[int]


_ONE_ROW = _Axis([(0, 1, 1)], [1])


@functools.lru_cache(64)
def _slide(size: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> _Axis:
    span = (kernel - 1) * dilation + 1
    if 2 * padding > kernel:
        raise InvalidArgumentError(f"a pool's padding of {padding} is over half its kernel of {kernel}")
    # With `ceil_mode` the last window may overhang, but must start inside the input.
    starts = range(-padding, min(size + padding - span + (stride if ceil_mode else 1), size), stride)
    if not starts:
        raise ShapeError(f"a pool's window of {span} is larger than the padded input of {size + 2 * padding}")
    step = min(dilation, size)
    return _Axis(
        [(start if start >= 0 else start % dilation, min(start + span, size), step) for start in starts],
        [min(span, size + padding - start) for start in starts],
    )


def _sliding(
    sizes: Sequence[int],
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> list[_Axis]:
    settings = (
        per_axis("kernel_size", kernel_size, len(sizes)),
        per_axis("stride", kernel_size if stride is None else stride, len(sizes)),
        per_axis("padding", padding, len(sizes), least=0),
        per_axis("dilation", dilation, len(sizes)),
    )
    return [_slide(*each, ceil_mode) for each in zip(sizes, *settings, strict=True)]


def _adaptive(name: str, input: Tensor, axes: int, output_size: OutputSize) -> list[_Axis]:
    check_spatial(name, input, axes)
    wanted = output_size if isinstance(output_size, Sequence) else [output_size] * axes
    if len(wanted) != axes:
        raise InvalidArgumentError(f"{name}: output_size must be one or {axes} integers, not {output_size}")
    result = []
    for size, given in zip(input.shape[-axes:], wanted, strict=True):
        count = size if given is None else whole_number("output_size", given, least=1)
        windows = [(i * size // count, -(-(i + 1) * size // count), 1) for i in range(count)]
        result.append(_Axis(windows, [stop - start for start, stop, _ in windows]))
    return result


def _greatest(input: Tensor, axes: list[_Axis], return_indices: bool) -> Any:
    if len(axes) == 1:
        pooled = _core.max_pool(input.unsqueeze(-2), _ONE_ROW.windows, axes[0].windows)
        values, indices = (each.squeeze(-2) for each in pooled)
    else:
        values, indices = _core.max_pool(input, axes[0].windows, axes[1].windows)
    return (values, indices.long()) if return_indices else values


def _average(
    input: Tensor, axes: list[_Axis], count_padding: bool = True, divisor: int | None = None
) -> Tensor:
    if len(axes) == 1:
        return _average(input.unsqueeze(-2), [_ONE_ROW, *axes], count_padding, divisor).squeeze(-2)
    if divisor == 0:
        raise InvalidArgumentError("a pool's divisor_override must not be zero")
    rows, columns = (
        tensor(axis.padded_sizes if count_padding else [stop - start for start, stop, _ in axis.windows])
        for axis in axes
    )
    sums = _core.sum_pool(input, axes[0].windows, axes[1].windows)
    return (sums / (divisor or outer(rows, columns).float())).to(input.dtype)


def max_pool(
    axes: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The greatest value in each window of the spatial axes, and if asked its index."""
    check_spatial(f"max_pool{axes}d", input, axes)
    windows = _sliding(input.shape[-axes:], kernel_size, stride, padding, dilation, ceil_mode)
    return _greatest(input, windows, return_indices)


def avg_pool(
    axes: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of the spatial axes."""
    check_spatial(f"avg_pool{axes}d", input, axes)
    windows = _sliding(input.shape[-axes:], kernel_size, stride, padding, 1, ceil_mode)
    return _average(input, windows, count_include_pad, divisor_override)


def adaptive_max_pool(axes: int, input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """Max pooling over windows that are chosen to give this size."""
    return _greatest(input, _adaptive(f"adaptive_max_pool{axes}d", input, axes, output_size), return_indices)


def adaptive_avg_pool(axes: int, input: Tensor, output_size: OutputSize) -> Tensor:
    """Average pooling over windows that are chosen to give this size."""
    return _average(input, _adaptive(f"adaptive_avg_pool{axes}d", input, axes, output_size))


max_pool1d, max_pool2d = with_axes(max_pool, 1), with_axes(max_pool, 2)
avg_pool1d, avg_pool2d = with_axes(avg_pool, 1), with_axes(avg_pool, 2)
adaptive_max_pool1d, adaptive_max_pool2d = with_axes(adaptive_max_pool, 1), with_axes(adaptive_max_pool, 2)
adaptive_avg_pool1d, adaptive_avg_pool2d = with_axes(adaptive_avg_pool, 1), with_axes(adaptive_avg_pool, 2)
