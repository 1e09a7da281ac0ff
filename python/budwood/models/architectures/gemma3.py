"""Gemma 3's text-only models."""

from dataclasses import replace

from budwood.models.config import Config
from budwood.models.decoder import DecoderLayer, DecoderLM, DecoderSpec, read_windows
from budwood.models.layers import ForwardContext
from budwood.models.rope import read_rotary
from budwood.tensors import Tensor


class Gemma3Layer(DecoderLayer):
    """A norm follows each block as well, so the residuals cannot be fused into the projections."""

    def __init__(self, spec: DecoderSpec, index: int) -> None:
        super().__init__(spec, index)
        self.pre_feedforward_layernorm = spec.norm()
        self.post_feedforward_layernorm = spec.norm()

    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        """[tokens, width] in and out; the last layer returns the logit rows only."""
        change = self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), ctx))
        x = ctx.needed(x, self.index) + change
        output: Tensor = x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x), ctx))
        return output


class Gemma3(DecoderLM):
    """Five local layers to each global one, with scaled embeddings and norms that multiply by 1 + weight."""

    model_type = "gemma3_text"
    layer_class = Gemma3Layer
    defaults = Config.defaults(
        head_dim=256,
        hidden_activation="gelu_pytorch_tanh",
        max_position_embeddings=131_072,
        num_attention_heads=8,
        num_key_value_heads=4,
        rope_local_base_freq=10_000.0,
        rope_theta=1_000_000.0,
        sliding_window=4096,
        tie_word_embeddings=True,
        vocab_size=262_208,
    )

    @staticmethod
    def describe(config: Config) -> DecoderSpec:
        """Local layers have a window and a rotation of their own."""
        config.refuse("attn_logit_softcapping")
        spec = DecoderSpec.read(config, "hidden_activation")
        period = config.count("sliding_window_pattern", 6)
        windows = read_windows(config, lambda layer: (layer + 1) % period != 0)
        causal = not config.flag("use_bidirectional_attention")
        if not causal:  # as in EmbeddingGemma; the window is then shared between the two sides
            windows = [window and window // 2 + 1 for window in windows]
        spec = spec.with_windows(windows, read_rotary(config, spec.head_dim, local=True))
        return replace(
            spec.with_attention_bias(config),
            causal=causal,
            attention_scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
            qk_norm=True,
            norm_offset=1.0,
            embedding_scale=spec.width**0.5,
            logit_softcap=config.optional_number("final_logit_softcapping"),
        )
