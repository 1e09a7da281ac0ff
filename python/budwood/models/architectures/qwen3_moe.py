"""Qwen3's mixtures of experts."""

from dataclasses import dataclass, replace

from budwood import nn
from budwood.models.config import Config
from budwood.models.decoder import DecoderLayer, DecoderLM, DecoderSpec, read_windows
from budwood.models.layers import ExpertSpec, GatedMLP, SparseMLP


@dataclass(frozen=True, kw_only=True)
class Qwen3MoeSpec(DecoderSpec):
    """With each layer's experts, or None for a dense MLP."""

    experts: list[ExpertSpec | None]


class Qwen3MoeLayer(DecoderLayer):
    """Qwen3's layer, with experts for its MLP."""

    def make_mlp(self, spec: Qwen3MoeSpec) -> nn.Module:
        """Some layers may stay dense."""
        experts = spec.experts[self.index]
        return SparseMLP(spec, experts) if experts else GatedMLP(spec)


class Qwen3Moe(DecoderLM):
    """Qwen3 in which a softmax routes each token to a few small MLPs."""

    model_type = "qwen3_moe"
    layer_class = Qwen3MoeLayer
    defaults = Config.defaults(
        hidden_act="silu",
        intermediate_size=6144,
        max_position_embeddings=32_768,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        num_key_value_heads=4,
        rope_theta=10_000.0,
        sliding_window=4096,
    )

    @staticmethod
    def describe(config: Config) -> Qwen3MoeSpec:
        """If windows are on, every layer slides."""
        slides = config.flag("use_sliding_window")
        spec = DecoderSpec.read(config).with_attention_bias(config)
        spec = replace(spec, qk_norm=True, windows=read_windows(config, lambda layer: slides))
        experts = ExpertSpec.read(config, normalize=config.flag("norm_topk_prob"))
        step, dense = config.count("decoder_sparse_step", 1), config.indices("mlp_only_layers", ())
        sparse = [(layer + 1) % step == 0 and layer not in dense for layer in range(spec.layers)]
        return Qwen3MoeSpec(**vars(spec), experts=[experts if each else None for each in sparse])
