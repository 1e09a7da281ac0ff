"""Granite 3 and 4's dense models."""

from dataclasses import dataclass, replace

from budwood.models.architectures.llama import Llama
from budwood.models.config import Config
from budwood.models.decoder import Decoder, DecoderLayer, DecoderLM, DecoderSpec
from budwood.models.layers import ForwardContext
from budwood.tensors import Tensor


@dataclass(frozen=True, kw_only=True)
class GraniteSpec(DecoderSpec):
    """With the two multipliers that other families lack."""

    residual_multiplier: float
    logits_scaling: float


class GraniteLayer(DecoderLayer):
    """Each block's output is scaled before it joins the residual."""

    def __init__(self, spec: GraniteSpec, index: int) -> None:
        super().__init__(spec, index)
        self.multiplier = spec.residual_multiplier

    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        """[tokens, width] in and out; the last layer returns the logit rows only."""
        x = ctx.needed(x, self.index) + self.self_attn(self.input_layernorm(x), ctx) * self.multiplier
        output: Tensor = x + self.mlp(self.post_attention_layernorm(x), ctx) * self.multiplier
        return output


class GraniteDecoder(Decoder):
    """The head is linear, so the logits are scaled through its input, which is far narrower."""

    spec: GraniteSpec

    def forward(self, ctx: ForwardContext) -> Tensor:
        """The hidden state of each logit row, over `logits_scaling`."""
        return super().forward(ctx) / self.spec.logits_scaling


class Granite(DecoderLM):
    """Llama with multipliers on the embedding, the attention scores, the residuals and the logits."""

    model_type = "granite"
    body_class = GraniteDecoder
    layer_class = GraniteLayer
    defaults = Llama.defaults

    @staticmethod
    def describe(config: Config) -> GraniteSpec:
        """Each multiplier is 1 unless given, that of attention too."""
        spec = replace(
            Llama.describe(config),
            embedding_scale=config.number("embedding_multiplier", 1),
            attention_scale=config.number("attention_multiplier", 1),
        )
        return GraniteSpec(
            **vars(spec),
            residual_multiplier=config.number("residual_multiplier", 1),
            logits_scaling=config.number("logits_scaling", 1),
        )
