"""Qwen3.5's text models: three Gated DeltaNet layers to each of gated attention."""

from dataclasses import dataclass, replace
from typing import ClassVar

from budwood import _core, nn
from budwood.models.config import Config
from budwood.models.decoder import DecoderLayer, DecoderLM, DecoderSpec
from budwood.models.layers import (
    FULL,
    MAX_WIDTH,
    Attention,
    ForwardContext,
    HeadNorm,
    ShortConv,
    linear,
    placeholder,
    read_layer_types,
)
from budwood.tensors import Tensor

_LINEAR = "linear_attention"


@dataclass(frozen=True, kw_only=True)
class Qwen35Spec(DecoderSpec):
    """With the sizes of Gated DeltaNet."""

    layer_types: list[str]
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    taps: int

    @property
    def channels(self) -> int:
        """The width of its queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def state(self, layer: int) -> nn.LayerState:
        """A Gated DeltaNet layer keeps its convolution's latest inputs, and a matrix for each head."""
        if self.layer_types[layer] == FULL:
            return super().state(layer)
        return nn.RecurrentState(
            (self.taps - 1) * self.channels, self.value_heads * self.key_dim, self.value_dim
        )


class GatedDeltaNet(nn.Module):
    """A short convolution, the gated delta rule, and a gated norm of each head."""

    other_weights = ("A_log", "dt_bias")

    def __init__(self, spec: Qwen35Spec, index: int) -> None:
        super().__init__()
        self.spec, self.index = spec, index
        values = spec.value_heads * spec.value_dim
        self.in_proj_qkv = linear(spec.width, spec.channels)
        self.in_proj_z = linear(spec.width, values)
        self.in_proj_b = linear(spec.width, spec.value_heads)
        self.in_proj_a = linear(spec.width, spec.value_heads)
        self.conv1d = ShortConv(spec.channels, spec.taps, index, silu=True)
        self.A_log = placeholder(spec.value_heads)
        self.dt_bias = placeholder(spec.value_heads)
        self.norm = HeadNorm(replace(spec, norm_offset=0.0), spec.value_dim)
        self.out_proj = linear(values, spec.width)

    def forward(self, x: Tensor, ctx: ForwardContext, residual: Tensor) -> Tensor:
        """The recurrence's output for x, added to `residual`."""
        spec = self.spec
        qkv, z, b, a = ctx.project(x, self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a)
        inputs = self.conv1d(qkv, ctx), a, b, self.A_log, self.dt_bias
        mixed = _core.gated_delta_rule(
            *inputs, spec.key_heads, spec.key_dim, ctx.batch, ctx.cache, self.index
        )
        mixed = self.norm(ctx.after_mixer(mixed, self.index))
        gated = _core.gated(_core.Unary.silu, ctx.needed(z, self.index), mixed)
        return ctx.project_onto(residual, gated, self.out_proj)


class GatedAttention(Attention):
    """Each head's query comes with a gate for its output."""

    def add_projections(self, queries: int, keys: int) -> None:
        """q_proj holds a query and then a gate for each head."""
        super().add_projections(2 * queries, keys)

    def forward(self, x: Tensor, ctx: ForwardContext, residual: Tensor | None = None) -> Tensor:
        """The gated attention of x, added to `residual`."""
        heads, dim = self.spec.heads, self.spec.head_dim
        both, k, v = ctx.project(x, self.q_proj, self.k_proj, self.v_proj)
        both = _core.reshape_rows(both, (heads, 2, dim))
        q, gate = (_core.reshape_rows(_core.slice(both, 2, i, i + 1, 1), (heads * dim,)) for i in (0, 1))
        mixed = _core.gated(_core.Unary.sigmoid, ctx.needed(gate, self.index), self.attend(q, k, v, ctx))
        return ctx.project_onto(residual, mixed, self.o_proj)


class Qwen35Layer(DecoderLayer):
    """Llama's layer, with either mixer."""

    def __init__(self, spec: Qwen35Spec, index: int) -> None:
        super().__init__(
            spec, index, None if spec.layer_types[index] == FULL else {"self_attn": "linear_attn"}
        )

    def make_mixer(self, spec: Qwen35Spec) -> nn.Module:
        """By the layer's type."""
        return (GatedAttention if spec.layer_types[self.index] == FULL else GatedDeltaNet)(spec, self.index)


class Qwen35(DecoderLM):
    """Norms multiply by 1 + weight, and RoPE turns a quarter of each head.

    For text, the three axes of its multimodal RoPE have one position, so it is the plain one.
    """

    model_type = "qwen3_5_text"
    layer_class: ClassVar[type[nn.Module]] = Qwen35Layer
    defaults = Config.defaults(
        head_dim=256,
        hidden_act="silu",
        max_position_embeddings=32_768,
        num_key_value_heads=4,
        partial_rotary_factor=0.25,
        rope_theta=10_000.0,
        vocab_size=248_320,
    )

    @staticmethod
    def describe(config: Config) -> Qwen35Spec:
        """Every fourth layer attends, unless the config says otherwise."""
        config.require(attn_output_gate=True)
        config.choice("hidden_act", dict.fromkeys(("silu", "swish")))  # the convolution has no other
        spec = DecoderSpec.read(config, partial_rope=True).with_attention_bias(config)
        period = config.count("full_attention_interval", 4)
        key_heads = config.count("linear_num_key_heads", 16, most=MAX_WIDTH)
        value_heads = config.count("linear_num_value_heads", 32, most=MAX_WIDTH)
        if value_heads % key_heads:
            config.reject("linear_num_key_heads", f"a divisor of linear_num_value_heads ({value_heads})")
        return Qwen35Spec(
            **vars(replace(spec, qk_norm=True, norm_offset=1.0)),
            layer_types=read_layer_types(
                config, (_LINEAR, FULL), lambda i: _LINEAR if (i + 1) % period else FULL
            ),
            key_heads=key_heads,
            key_dim=config.count("linear_key_head_dim", 128, most=MAX_WIDTH),
            value_heads=value_heads,
            value_dim=config.count("linear_value_head_dim", 128, most=MAX_WIDTH),
            taps=config.count("linear_conv_kernel_dim", 4, least=2, most=MAX_WIDTH),
        )
