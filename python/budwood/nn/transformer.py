"""The original transformer's encoder and decoder, on padded batches. Masks are `MultiheadAttention`'s."""

import copy
import math
from collections.abc import Callable
from typing import ClassVar, TypeAlias

from budwood.checks import refusal, whole_number
from budwood.nn import functional, init
from budwood.nn.activations import Dropout
from budwood.nn.attention import MultiheadAttention
from budwood.nn.containers import ModuleList
from budwood.nn.linear import Linear
from budwood.nn.module import Module
from budwood.nn.norms import LayerNorm
from budwood.tensors import DType, Tensor, full

Block: TypeAlias = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Block] = {"relu": functional.relu, "gelu": functional.gelu}


class _Layer(Module):
    """Residual blocks, of which the last is feed-forward. Block n has `norm{n}` and `dropout{n}`."""

    _attentions: ClassVar[tuple[str, ...]]
    self_attn: MultiheadAttention

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Block = functional.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: object = None,
        dtype: DType | None = None,
    ) -> None:
        if isinstance(activation, str) and activation not in _ACTIVATIONS:
            raise refusal("activation", "'relu', 'gelu' or a function", activation)
        for name in self._attentions:
            self.add_module(name, MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first))
        self.linear1 = Linear(d_model, dim_feedforward, bias)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias)
        self.norm_first = norm_first
        for block in range(1, len(self._attentions) + 2):
            self.add_module(f"norm{block}", LayerNorm(d_model, layer_norm_eps, bias=bias))
            self.add_module(f"dropout{block}", Dropout(dropout))
        self.activation = _ACTIVATIONS[activation] if isinstance(activation, str) else activation
        self.to(device=device, dtype=dtype)

    def _feed_forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.linear2(self.dropout(self.activation(self.linear1(x))))
        return output

    def _residuals(self, x: Tensor, *attentions: Block) -> Tensor:
        for number, block in enumerate((*attentions, self._feed_forward), 1):
            norm, dropout = getattr(self, f"norm{number}"), getattr(self, f"dropout{number}")
            x = x + dropout(block(norm(x))) if self.norm_first else norm(x + dropout(block(x)))
        return x


def _attending(
    attention: Module, memory: Tensor | None, mask: Tensor | None, padding: Tensor | None, is_causal: bool
) -> Block:
    """Attention to `memory`, or without one to the input itself."""

    def block(x: Tensor) -> Tensor:
        keys = x if memory is None else memory
        output: Tensor = attention(x, keys, keys, padding, False, mask, is_causal=is_causal)[0]
        return output

    return block


class TransformerEncoderLayer(_Layer):
    """Self-attention, then a feed-forward block."""

    _attentions = ("self_attn",)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """Transform [length, batch, d_model], or the same `batch_first` or without a batch."""
        return self._residuals(
            src, _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        )


class TransformerDecoderLayer(_Layer):
    """Self-attention, attention to the encoder's output, then a feed-forward block."""

    _attentions = ("self_attn", "multihead_attn")
    multihead_attn: MultiheadAttention

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """Transform `tgt`, given the encoder's `memory`."""
        return self._residuals(
            tgt,
            _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal),
            _attending(self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal),
        )


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        self.num_layers = whole_number("num_layers", num_layers, least=0)
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.norm = norm

    def _through(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        for layer in self.layers:
            x = layer(x, *args, **kwargs)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """Copies of one layer, then `norm`. `enable_nested_tensor` and `mask_check` change nothing."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        """Pass `src` through the layers."""
        return self._through(
            src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal)
        )


class TransformerDecoder(_Stack):
    """Copies of one layer, then `norm`."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """Pass `tgt` through the layers."""
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self._through(tgt, memory, *masks, bool(tgt_is_causal), memory_is_causal)


class Transformer(Module):
    """An encoder and a decoder."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Block = functional.relu,
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: object = None,
        dtype: DType | None = None,
    ) -> None:
        layer = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first
        norms = [LayerNorm(d_model, layer_norm_eps, bias=bias) for _ in range(2)]
        self.encoder = custom_encoder or TransformerEncoder(
            TransformerEncoderLayer(*layer, bias), num_encoder_layers, norms[0]
        )
        self.decoder = custom_decoder or TransformerDecoder(
            TransformerDecoderLayer(*layer, bias), num_decoder_layers, norms[1]
        )
        self.d_model = d_model
        self.nhead = nhead
        self.batch_first = batch_first
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)
        self.to(device=device, dtype=dtype)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """The decoder's output for `tgt`, given the encoder's for `src`."""
        memory = self.encoder(src, src_mask, src_key_padding_mask, src_is_causal)
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        output: Tensor = self.decoder(tgt, memory, *masks, tgt_is_causal, memory_is_causal)
        return output

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: object = None, dtype: DType | None = None) -> Tensor:
        """A causal mask: -inf above the diagonal, and zeros."""
        return full((sz, sz), -math.inf, device=device, dtype=dtype).triu(1)
