"""The architectures that have no relatives here but Llama."""

from typing import ClassVar

from budwood.errors import UnsupportedError
from budwood.io.gguf.architectures.base import (
    FULL,
    Architecture,
    Config,
    Stored,
    blocks,
    read_windows,
    write_windows,
)
from budwood.io.gguf.metadata import Fields, Metadata


class SmolLM3(Architecture):
    """llama.cpp leaves RoPE out of every fourth layer, as the config does by default."""

    name = "smollm3"
    model_types = ("smollm3",)
    tied_by_default = True


class Granite(Architecture):
    """Llama with four multipliers."""

    name = "granite"
    model_types = ("granite",)
    _SCALES: ClassVar = {
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    }

    def metadata(self, config: Config, stored: Stored) -> Fields:
        scales = {key: float(config.get(field) or 1) for key, field in self._SCALES.items()}
        return super().metadata(config, stored) | scales

    def config(self, metadata: Metadata, stored: Stored) -> Fields:
        config = super().config(metadata, stored)
        config |= {field: metadata.get(key, float, 1.0) for key, field in self._SCALES.items()}
        if "attention.scale" not in metadata:
            config["attention_multiplier"] = config["head_dim"] ** -0.5
        return config


class Mistral3(Architecture):
    """Llama with a scale on queries that grows with the position."""

    name = "mistral3"
    model_types = ("ministral3",)

    def metadata(self, config: Config, stored: Stored) -> Fields:
        rope, fields = config["rope_parameters"][FULL], super().metadata(config, stored)
        if rope["rope_type"] == "yarn" and rope.get("mscale") and rope.get("mscale_all_dim"):
            fields["rope.scaling.yarn_log_multiplier"] = float(rope["mscale_all_dim"])
        return fields | {
            "attention.temperature_scale": float(rope.get("llama_4_scaling_beta", 0)),
            "rope.scaling.original_context_length": int(rope["original_max_position_embeddings"]),
        }

    def config(self, metadata: Metadata, stored: Stored) -> Fields:
        config = super().config(metadata, stored)
        original = metadata.count("rope.scaling.original_context_length", config["max_position_embeddings"])
        config["rope_parameters"] |= {
            "llama_4_scaling_beta": metadata.get("attention.temperature_scale", float, 0.0),
            "original_max_position_embeddings": original,
        }
        if multiplier := metadata.get("rope.scaling.yarn_log_multiplier", float, 0.0):
            config["rope_parameters"] |= {"mscale": 1.0, "mscale_all_dim": multiplier}
        return config


class Olmo2(Architecture):
    """OLMo 3, or without a window OLMo 2. All layers share one base for RoPE."""

    name = "olmo2"
    model_types = ("olmo3",)
    paths: ClassVar = {
        **{name: path for name, path in Architecture.paths.items() if name != "blk.{}.ffn_norm"},
        **blocks(post_attention_norm="post_attention_layernorm", post_ffw_norm="post_feedforward_layernorm"),
    }
    interleaved = False

    def metadata(self, config: Config, stored: Stored) -> Fields:
        fields = write_windows(config, super().metadata(config, stored))
        fields.pop("rope.freq_base_swa", None)
        return fields

    def config(self, metadata: Metadata, stored: Stored) -> Fields:
        config = super().config(metadata, stored)
        return read_windows(metadata, config, 4, config["rope_parameters"]["rope_theta"])


class Phi3(Architecture):
    """Fused projections. llama.cpp ignores its window."""

    name = "phi3"
    model_types = ("phi3",)
    paths: ClassVar = {
        **{name: path for name, path in Architecture.paths.items() if name != "blk.{}.ffn_gate"},
        **blocks(attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj"),
    }
    interleaved = False

    def config(self, metadata: Metadata, stored: Stored) -> Fields:
        config = super().config(metadata, stored)
        original = metadata.count("rope.scaling.original_context_length", config["max_position_embeddings"])
        return config | {"original_max_position_embeddings": original}


class GPT2(Architecture):
    """Nothing of Llama's but the outline."""

    name = "gpt2"
    model_types = ("gpt2",)
    paths: ClassVar = {
        "token_embd": "transformer.wte",
        "position_embd": "transformer.wpe",
        "output_norm": "transformer.ln_f",
        "output": "lm_head",
        **blocks(
            "transformer.h",
            attn_norm="ln_1",
            attn_qkv="attn.c_attn",
            attn_output="attn.c_proj",
            ffn_norm="ln_2",
            ffn_up="mlp.c_fc",
            ffn_down="mlp.c_proj",
        ),
    }
    interleaved = False
    tied_by_default = True
    _SIZES: ClassVar = {
        "block_count": "n_layer",
        "context_length": "n_positions",
        "embedding_length": "n_embd",
        "feed_forward_length": "n_inner",
        "attention.head_count": "n_head",
    }

    def metadata(self, config: Config, stored: Stored) -> Fields:
        if not config.get("scale_attn_weights", True) or config.get("scale_attn_by_inverse_layer_idx"):
            raise UnsupportedError("GGUF cannot express this GPT-2's scaling of attention")
        if (activation := config.get("activation_function")) not in (None, "gelu_new", "gelu_pytorch_tanh"):
            raise UnsupportedError(f"GGUF cannot express a GPT-2 with the activation {activation}")
        sizes = {key: int(config.get(field) or 4 * config["n_embd"]) for key, field in self._SIZES.items()}
        return sizes | {"attention.layer_norm_epsilon": float(config.get("layer_norm_epsilon") or 1e-5)}

    def config(self, metadata: Metadata, stored: Stored) -> Fields:
        sizes = {field: metadata.count(key) for key, field in self._SIZES.items()}
        epsilon = metadata.get("attention.layer_norm_epsilon", float)
        return {"model_type": "gpt2", "layer_norm_epsilon": epsilon, **sizes}

    def is_transposed(self, name: str) -> bool:
        return name.endswith((".c_attn.weight", ".c_proj.weight", ".c_fc.weight"))
