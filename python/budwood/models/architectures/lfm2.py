"""LFM2 and LFM2.5: gated short convolutions, between a few layers of attention."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from budwood import nn
from budwood.models.config import Config
from budwood.models.decoder import Decoder, DecoderLayer, DecoderLM, DecoderSpec
from budwood.models.layers import (
    FULL,
    MAX_WIDTH,
    Attention,
    ForwardContext,
    GatedMLP,
    ShortConv,
    linear,
    read_layer_types,
    split,
)
from budwood.tensors import Tensor

CONV = "conv"
MLP_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_LAYER_NAMES = {
    "mlp": "feed_forward",
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
}
_ATTENTION_NAMES = {"o_proj": "out_proj", "q_norm": "q_layernorm", "k_norm": "k_layernorm"}


@dataclass(frozen=True, kw_only=True)
class LfmSpec(DecoderSpec):
    """With the sizes of the convolutions."""

    layer_types: list[str]
    taps: int
    conv_bias: bool

    def state(self, layer: int) -> nn.LayerState:
        """A convolution keeps its latest inputs."""
        if self.layer_types[layer] == CONV:
            return nn.RecurrentState((self.taps - 1) * self.width)
        return super().state(layer)


class GatedConv(nn.Module):
    """out_proj(C * conv(B * x)), where B, C and x are projections of the input."""

    def __init__(self, spec: LfmSpec, index: int) -> None:
        super().__init__()
        self.index, self.width = index, spec.width
        self.in_proj = linear(spec.width, 3 * spec.width, bias=spec.conv_bias)
        self.conv = ShortConv(spec.width, spec.taps, index, bias=spec.conv_bias)
        self.out_proj = linear(spec.width, spec.width, bias=spec.conv_bias)

    def forward(self, x: Tensor, ctx: ForwardContext, residual: Tensor | None = None) -> Tensor:
        """The block's output for x, added to `residual`."""
        b, c, x = split(*ctx.project(x, self.in_proj), widths=[self.width] * 3)
        mixed = ctx.after_mixer(c * self.conv(b * x, ctx), self.index)
        return ctx.project_onto(residual, mixed, self.out_proj)


class Lfm2Layer(DecoderLayer):
    """Llama's layer under other names, with attention or a convolution."""

    def __init__(self, spec: LfmSpec, index: int) -> None:
        mixer = "conv" if spec.layer_types[index] == CONV else "self_attn"
        super().__init__(spec, index, _LAYER_NAMES | {"self_attn": mixer})

    def make_mixer(self, spec: Any) -> nn.Module:
        """By the layer's type."""
        return (
            GatedConv(spec, self.index) if spec.layer_types[self.index] == CONV else self.make_attention(spec)
        )

    def make_attention(self, spec: Any) -> nn.Module:
        """Qwen3's, under other names."""
        return Attention(spec, self.index, _ATTENTION_NAMES)

    def make_mlp(self, spec: Any) -> nn.Module:
        """Llama's, under other names."""
        return GatedMLP(spec, names=MLP_NAMES)


class LfmDecoder(Decoder):
    """Despite its name, the embedding norm is the last."""

    norm_name = "embedding_norm"


class Lfm2(DecoderLM):
    """The dense models."""

    model_type = "lfm2"
    body_class = LfmDecoder
    layer_class: ClassVar[type[nn.Module]] = Lfm2Layer
    defaults = Config.defaults(
        block_ffn_dim_multiplier=1.0,
        conv_L_cache=3,
        intermediate_size=12_288,
        max_position_embeddings=128_000,
        num_key_value_heads=8,
        rope_theta=1_000_000.0,
        tie_word_embeddings=True,
        vocab_size=65_536,
    )

    @staticmethod
    def describe(config: Config) -> LfmSpec:
        """Older configs list the layers that attend, and give the MLP's width as Llama 1 did."""
        width = config.count("block_ff_dim" if config.has("block_ff_dim") else "intermediate_size")
        if config.flag("block_auto_adjust_ff_dim", True):
            width = int(2 * width / 3)
            if multiplier := config.optional_number("block_ffn_dim_multiplier"):
                multiple = config.count("block_multiple_of", 256)
                width = -(-int(multiplier * width) // multiple) * multiple
        attending = config.indices("full_attn_idxs", range(config.count("num_hidden_layers")))
        types = read_layer_types(config, (CONV, FULL), lambda layer: FULL if layer in attending else CONV)
        return read_lfm(config | {"intermediate_size": width}, types)

    @property
    def ties_embeddings(self) -> bool:
        """The first checkpoints have their own word for it."""
        return self.config.flag("tie_embedding", super().ties_embeddings)


def read_lfm(config: Config, layer_types: list[str]) -> LfmSpec:
    """What all of these families have in common."""
    config.require(block_use_swiglu=True, use_pos_enc=True)
    spec = DecoderSpec.read(config | {"hidden_act": "silu"})
    return LfmSpec(
        **vars(replace(spec, qk_norm=True, norm_eps=config.number("norm_eps", 1e-5))),
        layer_types=layer_types,
        taps=config.count("conv_L_cache", least=2, most=MAX_WIDTH),
        conv_bias=config.flag("conv_bias"),
    )
