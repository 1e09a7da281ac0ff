"""Llama 1 to 3, and models that borrow its layout, such as SmolLM2 and TinyLlama."""

from dataclasses import replace

from budwood.models.config import Config
from budwood.models.decoder import DecoderLM, DecoderSpec


class Llama(DecoderLM):
    """The plain decoder, with optional biases."""

    model_type = "llama"
    defaults = Config.defaults(hidden_act="silu", max_position_embeddings=2048, rope_theta=10_000.0)

    @staticmethod
    def describe(config: Config) -> DecoderSpec:
        """One switch gives all of attention biases, and another the MLP."""
        return replace(DecoderSpec.read(config).with_attention_bias(config), mlp_bias=config.flag("mlp_bias"))
