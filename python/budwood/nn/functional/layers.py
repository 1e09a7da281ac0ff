"""The arithmetic of layers, with the weights as arguments."""

import math
from collections.abc import Sequence

from budwood import _core
from budwood._core import PackedWeight
from budwood.checks import one_of
from budwood.errors import DTypeError, InvalidArgumentError, OutOfRangeError, ShapeError
from budwood.tensors import Tensor, arange, cat, ones, stack, where, zeros
from budwood.tensors.in_place import in_place
from budwood.tensors.random import current_source


def linear(input: Tensor, weight: Tensor | PackedWeight, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias."""
    return _core.linear(input, weight, bias)


def embedding(input: Tensor, weight: Tensor | PackedWeight, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that `input` names. The row `padding_idx` gets no gradient."""
    rows = _core.embedding(weight, input)
    return rows if padding_idx is None else freeze_padding(rows, input, padding_idx % weight.shape[0])


def freeze_padding(rows: Tensor, ids: Tensor, padding_idx: int | None) -> Tensor:
    """Looked-up rows, with no gradient through those of the padding index."""
    if padding_idx is None or not rows.requires_grad:
        return rows
    return where((ids == padding_idx).unsqueeze(-1), rows.detach(), rows)


def check_probability(p: float) -> float:
    """A dropout probability, if it is one."""
    if not 0 <= p <= 1:
        raise InvalidArgumentError(f"a dropout probability must lie between 0 and 1, got {p}")
    return p


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In training, zero each element with probability `p` and scale the rest by 1 / (1 - p)."""
    if check_probability(p) == 0 or not training:
        return input
    if inplace:
        return in_place(dropout)(input, p)
    source = current_source()
    return _core.dropout(input, p, source.next_key(), source.row_keys)


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """`dropout` of whole channels of [batch, channels, length]."""
    return input * dropout(input.new_ones((*input.shape[:-1], 1)), p) if training else input


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """`dropout` of whole channels of [batch, channels, height, width]."""
    mask_shape = (*input.shape[:2], *[1] * (input.ndim - 2))
    return input * dropout(input.new_ones(mask_shape), p) if training else input


def _runs(name: str, input: Tensor, shape: Sequence[int], weight: Tensor | None) -> tuple[Tensor, Tensor]:
    """`input` and `weight` with the normalised dimensions merged into one."""
    shape = tuple(shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise ShapeError(f"{name}: an input of shape {input.shape} does not end in {shape}")
    if weight is None:
        weight = ones(shape)
    elif weight.shape != shape:
        raise ShapeError(f"{name}: a weight of shape {weight.shape} does not fit {shape}")
    return (input, weight) if len(shape) == 1 else (input.flatten(-len(shape)), weight.flatten())


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Give the last dimensions mean 0 and variance 1, then scale and shift."""
    runs, gain = _runs("layer_norm", input, normalized_shape, weight)
    if runs is input:
        return _core.layer_norm(runs, gain, bias, eps)
    return _core.layer_norm(runs, gain, None if bias is None else bias.flatten(), eps).reshape(input.shape)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    offset: float = 0.0,
) -> Tensor:
    """Give the last dimensions a mean square of 1, then scale by offset + weight.

    `eps` defaults to float32's machine epsilon.
    """
    runs, gain = _runs("rms_norm", input, normalized_shape, weight)
    result = _core.rms_norm(runs, gain, 2.0**-23 if eps is None else eps, 0.0 if weight is None else offset)
    return result if runs is input else result.reshape(input.shape)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel (dimension 1): in training over the batch, else by the running statistics."""
    for each in (running_mean, running_var, weight, bias):
        if input.ndim < 2 or (each is not None and each.shape != input.shape[1:2]):
            channels = "channels" if each is None else f"channels of shape {each.shape}"
            raise ShapeError(f"batch_norm: an input of shape {input.shape} lacks {channels} at dimension 1")
    count = input.shape[0] * math.prod(input.shape[2:])
    if training and count == 1:
        raise ShapeError(f"batch_norm: training needs several values per channel, got shape {input.shape}")
    if training:
        given = None if count else ones(input.shape[1], 2)  # an empty batch has no moments
    elif running_mean is None or running_var is None:
        raise InvalidArgumentError("batch_norm: outside training, give running_mean and running_var")
    else:
        given = stack([running_mean, running_var], 1)
    # The core's loops run along the last axis, so a matrix's batch goes there.
    x = input.T.unsqueeze(0) if input.ndim == 2 else input
    y, moments = _core.batch_norm(x, *_affine(input, weight, bias), eps, given)
    if training and count and running_mean is not None and running_var is not None:
        running_mean.lerp_(moments[:, 0], momentum)
        running_var.lerp_(moments[:, 1] * (count / (count - 1)), momentum)
    return y.squeeze(0).T.contiguous() if input.ndim == 2 else y


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each group of channels (dimension 1) of each item, then scale and shift each channel."""
    return _core.group_norm(input, *_affine(input, weight, bias), eps, num_groups)


def _affine(input: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    channels = input.shape[1:2]
    return ones(channels) if weight is None else weight, zeros(channels) if bias is None else bias


def normalize(input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Tensor:
    """Scale to a p-norm of 1 along a dimension."""
    return input / input.norm(p, dim, keepdim=True).clamp(min=eps)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along a dimension."""
    return (normalize(x1, 2, dim, eps) * normalize(x2, 2, dim, eps)).sum(dim)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A new last dimension with a 1 at each index. By default the largest index is the last class."""
    if tensor.dtype.is_floating_point:
        raise DTypeError(f"one_hot: expected integers, got {tensor.dtype.name}")
    classes = int(tensor.max()) + 1 if num_classes == -1 else num_classes
    if ((tensor < 0) | (tensor >= classes)).any():
        raise OutOfRangeError(f"one_hot: every index must be at least 0 and below {classes}")
    return (tensor.unsqueeze(-1) == arange(classes)).long()


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Extend dimensions: `pad` holds (before, after) pairs from the last. Negatives crop.

    The new values are a "constant", or the input's own: "reflect", "replicate" or "circular".
    """
    one_of("pad's mode", mode, ("constant", "reflect", "replicate", "circular"))
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise ShapeError(f"pad: {tuple(pad)} is not a pair for each of the last dimensions of {input.shape}")
    for axis, before, after in zip(range(input.ndim - 1, -1, -1), pad[::2], pad[1::2], strict=False):
        shape = input.shape
        if mode != "constant":
            input = input.index_select(axis, _padded_indices(mode, shape[axis], before, after))
            continue
        kept = input.narrow(axis, max(-before, 0), shape[axis] + min(before, 0) + min(after, 0))
        left, right = (
            input.new_full((*shape[:axis], max(n, 0), *shape[axis + 1 :]), value or 0)
            for n in (before, after)
        )
        input = cat([left, kept, right], axis)
    return input


def _padded_indices(mode: str, size: int, before: int, after: int) -> Tensor:
    if mode != "replicate" and max(before, after) > size - (mode == "reflect"):
        raise ShapeError(f"pad: a size of {size} is too small for a {mode} padding of {max(before, after)}")
    places = arange(-before, size + after)
    if mode == "reflect":
        return size - 1 - (size - 1 - places.abs()).abs()
    return places % size if mode == "circular" else places.clamp(0, size - 1)
