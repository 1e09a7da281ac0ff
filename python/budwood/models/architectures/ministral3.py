"""Ministral 3 and Devstral 2."""

from dataclasses import dataclass

from budwood import _core, nn
from budwood.models.architectures.mistral import Mistral
from budwood.models.config import Config
from budwood.models.decoder import DecoderLayer, DecoderLM, DecoderSpec
from budwood.models.layers import Attention, ForwardContext
from budwood.models.rope import rope_settings
from budwood.tensors import Tensor


@dataclass(frozen=True, kw_only=True)
class Ministral3Spec(DecoderSpec):
    """Queries are scaled by 1 + beta * log(1 + position // period)."""

    beta: float
    period: int


class Ministral3Attention(Attention):
    """Attention grows sharper past the context of pretraining."""

    spec: Ministral3Spec

    def attend(self, q: Tensor, k: Tensor, v: Tensor, ctx: ForwardContext) -> Tensor:
        """With each query scaled by its position."""
        scales = _core.position_scales(ctx.batch, self.spec.beta, self.spec.period)
        return super().attend(q * scales, k, v, ctx)


class Ministral3Layer(DecoderLayer):
    """Mistral's layer, with that attention."""

    def make_mixer(self, spec: Ministral3Spec) -> nn.Module:
        """In every layer."""
        return Ministral3Attention(spec, self.index)


class Ministral3(DecoderLM):
    """Mistral with YaRN, and Llama 4's scale on queries."""

    model_type = "ministral3"
    layer_class = Ministral3Layer
    defaults = Config.defaults(
        head_dim=128,
        hidden_act="silu",
        max_position_embeddings=262_144,
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 1_000_000.0,
            "factor": 16.0,
            "original_max_position_embeddings": 16_384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
        rope_theta=10_000.0,
    )

    @staticmethod
    def describe(config: Config) -> Ministral3Spec:
        """The scale's settings stand among RoPE's."""
        rope = rope_settings(config)
        return Ministral3Spec(
            **vars(Mistral.describe(config)),
            beta=rope.number("llama_4_scaling_beta") if rope.get("llama_4_scaling_beta") else 0.0,
            period=rope.count("original_max_position_embeddings"),
        )
