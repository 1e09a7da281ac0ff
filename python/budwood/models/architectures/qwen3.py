"""Qwen3's dense models."""

from dataclasses import replace

from budwood.models.architectures.qwen2 import Qwen2
from budwood.models.config import Config
from budwood.models.decoder import DecoderLM, DecoderSpec


class Qwen3(DecoderLM):
    """Qwen2 with a norm on each head's queries and keys."""

    model_type = "qwen3"
    defaults = Config.defaults(**Qwen2.defaults, head_dim=128)

    @staticmethod
    def describe(config: Config) -> DecoderSpec:
        """The norms take the place of Qwen2's biases."""
        return replace(Qwen2.describe(config).with_attention_bias(config), qk_norm=True)
