"""OLMo 3."""

from dataclasses import replace

from budwood import nn
from budwood.models.config import Config
from budwood.models.decoder import DecoderLM, DecoderSpec, read_windows
from budwood.models.layers import Attention, ForwardContext, GatedMLP, HeadNorm
from budwood.models.rope import read_rotary
from budwood.tensors import Tensor


class Olmo3Layer(nn.Module):
    """A norm follows each block, and none precedes it. Queries and keys are normalised across all heads."""

    def __init__(self, spec: DecoderSpec, index: int) -> None:
        super().__init__()
        self.index = index
        self.self_attn = Attention(spec, index)
        self.self_attn.q_norm = HeadNorm(spec, spec.heads * spec.head_dim)
        self.self_attn.k_norm = HeadNorm(spec, spec.kv_heads * spec.head_dim)
        self.mlp = GatedMLP(spec)
        self.post_attention_layernorm = spec.norm()
        self.post_feedforward_layernorm = spec.norm()

    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        """[tokens, width] in and out; the last layer returns the logit rows only."""
        x = ctx.needed(x, self.index) + self.post_attention_layernorm(self.self_attn(x, ctx))
        output: Tensor = x + self.post_feedforward_layernorm(self.mlp(x, ctx))
        return output


class Olmo3(DecoderLM):
    """Three sliding layers to each full one."""

    model_type = "olmo3"
    layer_class = Olmo3Layer
    defaults = Config.defaults(
        hidden_act="silu",
        max_position_embeddings=2048,
        rms_norm_eps=1e-5,
        rope_theta=500_000.0,
        sliding_window=4096,
    )

    @staticmethod
    def describe(config: Config) -> DecoderSpec:
        """Only the full layers' rotation is stretched for a long context."""
        spec = DecoderSpec.read(config).with_attention_bias(config)
        windows = read_windows(config, lambda layer: (layer + 1) % 4 != 0)
        return replace(
            spec.with_windows(windows, read_rotary(config, spec.head_dim, local=True)), qk_norm=True
        )
