"""Batches of sequences that differ in length: padded, or packed for the recurrent layers."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from budwood import exports
from budwood.checks import one_of
from budwood.errors import InvalidArgumentError, ShapeError
from budwood.nn.functional import pad
from budwood.tensors import Tensor, arange, as_tensor, stack

__all__ = ["PackedSequence", "pack_padded_sequence", "pack_sequence", "pad_packed_sequence", "pad_sequence"]


class PackedSequence(NamedTuple):
    """Sequences, longest first, in order of time: step t has a row for each of the first `batch_sizes[t]`.

    The indices lead to that order from the caller's and back, and are None if the two are the same.
    """

    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None

    def to(self, *args: Any, **kwargs: Any) -> "PackedSequence":
        """The sequences with their data converted, as by `Tensor.to`."""
        return self._replace(data=self.data.to(*args, **kwargs))


def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stack tensors [length, ...] as [longest, batch, ...]."""
    one_of("padding_side", padding_side, ("left", "right"))
    sequences = list(sequences)
    longest = max(map(len, sequences), default=0)

    def padded(x: Tensor) -> Tensor:
        sides = (0, longest - len(x)) if padding_side == "right" else (longest - len(x), 0)
        return pad(x, (0, 0) * (x.ndim - 1) + sides, value=padding_value)

    return stack([padded(x) for x in sequences], 0 if batch_first else 1)


def pack_padded_sequence(
    input: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Drop the padding of [steps, batch, ...]."""
    x, sizes = input.transpose(0, 1) if batch_first else input, as_tensor(lengths).long()
    if sizes.shape != x.shape[1:2] or sizes.min() < 1 or sizes.max() > len(x):
        raise ShapeError(
            f"pack_padded_sequence: shape {input.shape} needs {x.size(1)} lengths from 1 to {len(x)}"
        )
    sizes, order = sizes.sort(descending=True)
    if enforce_sorted and not order.equal(arange(len(order))):
        raise InvalidArgumentError("the lengths must not rise; or pass enforce_sorted=False")
    present = arange(int(sizes[0])).unsqueeze(1) < sizes
    steps, ranks = present.nonzero(as_tuple=True)
    data = x.flatten(0, 1).index_select(0, steps * len(order) + order[ranks])
    return PackedSequence(data, present.sum(1), *(() if enforce_sorted else (order, order.argsort())))


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Pack tensors [length, ...]."""
    return pack_padded_sequence(pad_sequence(sequences), list(map(len, sequences)), False, enforce_sorted)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The inverse of `pack_padded_sequence`: the padded batch, and the lengths."""
    data, batch_sizes, _, ranks = sequence
    if total_length is not None and total_length < len(batch_sizes):
        raise ShapeError(f"total_length is {total_length}, but a sequence has {len(batch_sizes)} steps")
    sizes = pad(batch_sizes, (0, (total_length or len(batch_sizes)) - len(batch_sizes))).unsqueeze(1)
    ranks = arange(int(batch_sizes[0])) if ranks is None else ranks
    present = ranks < sizes
    rows = (sizes.cumsum(0) - sizes + ranks).where(present, len(data))
    with_padding = pad(data, (0, 0) * (data.ndim - 1) + (0, 1), value=padding_value)
    return with_padding[rows.T if batch_first else rows], present.sum(0)


exports.publish(globals())
