"""LFM3: LFM2 with sliding and gated attention, and a norm on both sides of each block."""

from dataclasses import dataclass

from budwood import _core, nn
from budwood.models.architectures.lfm2 import CONV, Lfm2Layer, LfmDecoder, LfmSpec, read_lfm
from budwood.models.config import Config
from budwood.models.decoder import DecoderLM
from budwood.models.layers import FULL, SLIDING, Attention, ForwardContext, linear, read_layer_types
from budwood.models.rope import read_rotary
from budwood.tensors import Tensor


@dataclass(frozen=True, kw_only=True)
class Lfm3Spec(LfmSpec):
    """With the switches of its two additions."""

    attention_gate: bool
    sandwich_norm: bool


class HeadGatedAttention(Attention):
    """One gate scales each head's output."""

    def __init__(self, spec: Lfm3Spec, index: int) -> None:
        super().__init__(spec, index)
        self.g_proj = linear(spec.width, spec.heads)

    def forward(self, x: Tensor, ctx: ForwardContext, residual: Tensor | None = None) -> Tensor:
        """The gated attention of x, added to `residual`."""
        heads, dim = self.spec.heads, self.spec.head_dim
        q, k, v, gate = ctx.project(x, self.q_proj, self.k_proj, self.v_proj, self.g_proj)
        gate = _core.unary(_core.Unary.sigmoid, ctx.needed(gate, self.index))
        mixed = _core.reshape_rows(self.attend(q, k, v, ctx), (heads, dim))
        mixed = mixed * _core.reshape_rows(gate, (heads, 1))
        return ctx.project_onto(residual, _core.reshape_rows(mixed, (heads * dim,)), self.o_proj)


class Lfm3Layer(Lfm2Layer):
    """A norm may follow each block as well."""

    def __init__(self, spec: Lfm3Spec, index: int) -> None:
        super().__init__(spec, index)
        self.post_operator_norm = spec.norm() if spec.sandwich_norm else nn.Identity()
        self.post_ffn_norm = spec.norm() if spec.sandwich_norm else nn.Identity()

    def make_attention(self, spec: Lfm3Spec) -> nn.Module:
        """Under Llama's names."""
        return (HeadGatedAttention if spec.attention_gate else Attention)(spec, self.index)

    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        """[tokens, width] in and out; the last layer returns the logit rows only."""
        x = ctx.needed(x, self.index) + self.post_operator_norm(self.self_attn(self.operator_norm(x), ctx))
        output: Tensor = x + self.post_ffn_norm(self.feed_forward(self.ffn_norm(x), ctx))
        return output


class Lfm3(DecoderLM):
    """Convolutions alternate with attention, which is full and sliding by turns."""

    model_type = "lfm3"
    body_class = LfmDecoder
    layer_class = Lfm3Layer
    defaults = Config.defaults(
        conv_L_cache=7,
        head_dim=128,
        max_position_embeddings=128_000,
        num_key_value_heads=4,
        rope_parameters={
            SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
            FULL: {"rope_type": "proportional", "rope_theta": 1_000_000.0, "partial_rotary_factor": 0.5},
        },
        rope_theta=1_000_000.0,
        sliding_window=256,
        tie_word_embeddings=True,
        vocab_size=128_000,
    )

    @staticmethod
    def describe(config: Config) -> Lfm3Spec:
        """Sliding layers have a rotation of their own."""
        types = read_layer_types(
            config, (CONV, FULL, SLIDING), lambda i: (SLIDING if i else CONV, CONV, FULL, CONV)[i % 4]
        )
        spec = read_lfm(config, types).with_attention_bias(config)
        windows = [config.count("sliding_window") if name == SLIDING else 0 for name in types]
        return Lfm3Spec(
            **vars(spec.with_windows(windows, read_rotary(config, spec.head_dim, local=True))),
            attention_gate=config.flag("use_attention_gate", True),
            sandwich_norm=config.flag("use_sandwich_norm", True),
        )
