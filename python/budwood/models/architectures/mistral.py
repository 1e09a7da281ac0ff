"""Mistral."""

from dataclasses import replace

from budwood.models.config import Config
from budwood.models.decoder import DecoderLM, DecoderSpec, read_windows


class Mistral(DecoderLM):
    """Llama with a sliding window, which later versions switch off."""

    model_type = "mistral"
    defaults = Config.defaults(
        hidden_act="silu",
        max_position_embeddings=131_072,
        num_key_value_heads=8,
        rope_theta=10_000.0,
        sliding_window=4096,
    )

    @staticmethod
    def describe(config: Config) -> DecoderSpec:
        """Every layer slides, unless `layer_types` says which do."""
        return replace(DecoderSpec.read(config), windows=read_windows(config, lambda layer: True))
