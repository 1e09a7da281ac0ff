"""Qwen2 and Qwen2.5."""

from dataclasses import replace

from budwood.models.config import Config
from budwood.models.decoder import DecoderLM, DecoderSpec, read_windows


class Qwen2(DecoderLM):
    """Llama with biases on queries, keys and values."""

    model_type = "qwen2"
    defaults = Config.defaults(
        hidden_act="silu",
        max_position_embeddings=32_768,
        num_key_value_heads=32,
        rope_theta=10_000.0,
        sliding_window=4096,
    )

    @staticmethod
    def describe(config: Config) -> DecoderSpec:
        """If windows are on, the layers from `max_window_layers` up slide."""
        spec = DecoderSpec.read(config)
        slides, first = config.flag("use_sliding_window"), config.count("max_window_layers", 28, least=0)
        return replace(
            spec, qkv_bias=True, windows=read_windows(config, lambda layer: slides and layer >= first)
        )
