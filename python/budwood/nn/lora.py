"""A trainable low-rank change to a Linear or an Embedding, with PEFT's arithmetic and gradients."""

import math
from collections.abc import Iterator

from budwood import _core
from budwood._core import PackedWeight
from budwood.checks import real_number, whole_number
from budwood.errors import InvalidArgumentError
from budwood.nn import init
from budwood.nn.functional.layers import check_probability, dropout, freeze_padding
from budwood.nn.module import Module
from budwood.nn.parameter import Parameter, Weight
from budwood.tensors import Tensor, arange, cat, enable_grad, no_grad, stack, zeros
from budwood.tensors.autograd import grad

_CHUNK_ELEMENTS = 1 << 20  # of a packed weight, unpacked at a time


class LoRA(Module):
    """The change scale * lora_B @ lora_A to a weight. Attach one with a layer's `add_lora`.

    `lora_A` is [rank, in] and `lora_B` is [out, rank]; an embedding's `in` is its vocabulary. With DoRA,
    each output's weights are then rescaled to the length in `magnitude` [out].
    """

    def __init__(
        self,
        weight: Weight,
        rank: int = 8,
        alpha: float = 8,
        *,
        dropout: float = 0.0,
        use_rslora: bool = False,
        use_dora: bool = False,
        embedding: bool = False,
    ) -> None:
        self.rank = whole_number("a LoRA's rank", rank, least=1)
        self.alpha = alpha
        self.use_rslora = use_rslora
        self.scale = real_number("a LoRA's alpha", alpha.item() if isinstance(alpha, Tensor) else alpha) / (
            math.sqrt(rank) if use_rslora else rank
        )
        self.dropout = check_probability(dropout)
        self.embedding = embedding
        outputs, inputs = weight.shape[::-1] if embedding else weight.shape
        self.lora_A = Parameter(zeros(rank, inputs))
        self.lora_B = Parameter(zeros(outputs, rank))
        if embedding:
            init.normal_(self.lora_B)
        else:
            init.kaiming_uniform_(self.lora_A, a=math.sqrt(5))
        self._base_squares = _SquaredNorms(axis=0 if embedding else 1)
        self.magnitude = Parameter(self._base_squares.of(weight).sqrt()) if use_dora else None

    def factors(self) -> tuple[Tensor, Tensor, float] | None:
        """What a layer's own product can add as it goes; None if DoRA or dropout needs `adapt_linear`."""
        is_plain = self.magnitude is None and not (self.training and self.dropout)
        return (self.lora_A, self.lora_B, self.scale) if is_plain else None

    def adapt_linear(self, y: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        """The adapted output, from the layer's own output y = x @ weight.T + bias."""
        kept = dropout(x, self.dropout, self.training)
        if self.magnitude is None:
            return self._add_change(y, kept)
        if kept is not x:
            # PEFT rescales the base layer's answer to the dropped input, and leaves the rest of y as it is.
            base = _core.linear(kept, weight, None)
            return y - base + self._add_change(base, kept) * self.gain(weight)
        if bias is None:
            return self._add_change(y, x) * self.gain(weight)
        return self._add_change(y - bias, x) * self.gain(weight) + bias

    def adapt_embedding(self, y: Tensor, ids: Tensor, weight: Weight, padding_idx: int | None) -> Tensor:
        """The adapted output, from the layer's own rows `y`. As in PEFT, there is no dropout."""
        codes = freeze_padding(_core.index_select(self.lora_A, 1, ids).movedim(0, -1), ids, padding_idx)
        y = y + _core.linear(codes * self.scale, self.lora_B, None)
        return y if self.magnitude is None else y * self.gain(weight)

    def merged(self, weight: Weight) -> Tensor:
        """The adapted weight in f32, laid out like `weight`."""
        with no_grad():
            base = weight.unpack() if isinstance(weight, PackedWeight) else weight.float()
            adapted = (base.T if self.embedding else base) + (self.lora_B * self.scale) @ self.lora_A
            if self.magnitude is not None:
                adapted = adapted * self.gain(weight).unsqueeze(1)
            return adapted.T.contiguous() if self.embedding else adapted

    def gain(self, weight: Weight) -> Tensor:
        """DoRA's factor for each output: magnitude / |W + sBA|, with the norm held constant.

        Row by row, |W + sBA|² = |W|² + sB · (2 W Aᵀ + sB A Aᵀ), so nothing as large as W is formed.
        """
        if self.magnitude is None:
            raise InvalidArgumentError("only a DoRA has a gain; pass use_dora=True to add_lora")
        with no_grad():
            down, up = self.lora_A.detach(), self.lora_B * self.scale
            crossed = _times(down, weight) if self.embedding else _core.linear(down, weight, None)
            squares = self._base_squares.of(weight) + (up * (crossed.T * 2 + up @ (down @ down.T))).sum(1)
            norm = squares.clamp(min=1e-24).sqrt()  # an all-zero row stays zero instead of becoming NaN
        return self.magnitude / norm

    def _add_change(self, y: Tensor, x: Tensor) -> Tensor:
        return _core.add_low_rank(y, x, self.lora_A, self.lora_B, self.scale)

    def extra_repr(self) -> str:
        """The rank, scale and options."""
        dora = self.magnitude is not None
        return f"rank={self.rank}, scale={self.scale:g}, dropout={self.dropout}, dora={dora}"


def _times(x: Tensor, weight: Weight) -> Tensor:
    """x @ weight. A packed weight offers this product only as the gradient of `linear`."""
    if not isinstance(weight, PackedWeight):
        return x @ weight.float()
    probe = zeros(len(x), weight.shape[1], requires_grad=True)
    with enable_grad():
        product: Tensor = grad(_core.linear(probe, weight, None), probe, x)[0]
    return product


def _row_chunks(weight: Weight) -> Iterator[Tensor]:
    rows, columns = weight.shape
    for ids in arange(rows).split(max(_CHUNK_ELEMENTS // max(columns, 1), 1)):
        yield _core.embedding(weight, ids)


class _SquaredNorms:
    """A weight's sums of squares along an axis, computed again only when the weight has changed."""

    def __init__(self, axis: int) -> None:
        self._axis = axis
        self._known: tuple[Weight, object, Tensor] | None = None

    def of(self, weight: Weight) -> Tensor:
        state = None if isinstance(weight, PackedWeight) else (weight._address, weight._version)
        if self._known is None or self._known[0] is not weight or self._known[1] != state:
            with no_grad():
                parts = [chunk.square().sum(self._axis) for chunk in _row_chunks(weight)]
                self._known = weight, state, cat(parts) if self._axis else stack(parts).sum(0)
        return self._known[2]
