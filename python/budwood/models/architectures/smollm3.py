"""SmolLM3."""

from dataclasses import replace

from budwood.models.architectures.llama import Llama
from budwood.models.config import Config
from budwood.models.decoder import DecoderLM, DecoderSpec, read_windows


class SmolLM3(DecoderLM):
    """Llama in which every fourth layer has no RoPE."""

    model_type = "smollm3"
    defaults = Config.defaults(
        hidden_act="silu",
        max_position_embeddings=32_768,
        num_key_value_heads=4,
        rope_theta=2_000_000.0,
        tie_word_embeddings=True,
    )

    @staticmethod
    def describe(config: Config) -> DecoderSpec:
        """If windows are on, the layers without RoPE slide."""
        spec = Llama.describe(config)
        interval = config.count("no_rope_layer_interval", 4)
        # Despite the field's name, 1 marks a layer that has RoPE.
        rotates = config.get("no_rope_layers") or [(layer + 1) % interval for layer in range(spec.layers)]
        if not isinstance(rotates, list) or len(rotates) < spec.layers:
            config.reject("no_rope_layers", f"a list of {spec.layers} zeros and ones")
        slides = config.flag("use_sliding_window")
        return replace(
            spec,
            rotaries=[rotary if rotates[layer] else None for layer, rotary in enumerate(spec.rotaries)],
            windows=read_windows(config, lambda layer: slides and not rotates[layer]),
        )
