"""Gemma, in its four generations."""

from collections.abc import Mapping
from typing import ClassVar

from budwood.errors import UnsupportedError
from budwood.io.gguf.architectures.base import (
    FULL,
    SLIDING,
    Architecture,
    Array,
    Config,
    Stored,
    blocks,
    read_windows,
    write_windows,
)
from budwood.io.gguf.metadata import Fields, Metadata


class Gemma(Architecture):
    """Checkpoints hold a norm's weight as an offset from 1, and GGUF holds the sum."""

    name = "gemma"
    model_types: ClassVar[tuple[str, ...]] = ("gemma",)
    interleaved = False
    tied_by_default = True

    def converts(self, name: str, config: Config) -> bool:
        return name.endswith("norm.weight")

    def to_file(self, name: str, values: Array, config: Config) -> Array:
        return values + 1

    def to_model(self, name: str, values: Array, config: Config) -> Array:
        return values - 1


class Gemma2(Gemma):
    """A norm on both sides of each block."""

    name = "gemma2"
    model_types: ClassVar[tuple[str, ...]] = ("gemma2",)
    paths: ClassVar[Mapping[str, str]] = {
        **Architecture.paths,
        **blocks(
            post_attention_norm="post_attention_layernorm",
            ffn_norm="pre_feedforward_layernorm",
            post_ffw_norm="post_feedforward_layernorm",
        ),
    }


class Gemma3(Gemma2):
    """Local layers have a window and a rotation of their own."""

    name = "gemma3"
    model_types: ClassVar[tuple[str, ...]] = ("gemma3_text", "gemma3")
    _LAYERS_OF_27B = 62  # llama.cpp tells that model, and its other attention scale, by this

    def metadata(self, config: Config, stored: Stored) -> Fields:
        fields = write_windows(config, super().metadata(config, stored))
        if config.get("final_logit_softcapping"):
            fields["final_logit_softcapping"] = float(config["final_logit_softcapping"])
        return fields

    def config(self, metadata: Metadata, stored: Stored) -> Fields:
        config = read_windows(metadata, super().config(metadata, stored), 6)
        is_27b = config["num_hidden_layers"] == self._LAYERS_OF_27B
        scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
        softcap = metadata.get("final_logit_softcapping", float, 0.0) or None
        return config | {"query_pre_attn_scalar": scalar, "final_logit_softcapping": softcap}


class Gemma4(Gemma3):
    """Sizes differ by layer. Plain keys describe the full layers, and plain config fields the others."""

    name = "gemma4"
    model_types = ("gemma4_text", "gemma4")
    paths: ClassVar = {
        **Gemma3.paths,
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
        "blk.{}.layer_output_scale.weight": "model.layers.{}.layer_scalar",
        **blocks(
            inp_gate="per_layer_input_gate",
            proj="per_layer_projection",
            post_norm="post_per_layer_input_norm",
        ),
    }

    def converts(self, name: str, config: Config) -> bool:
        return False

    def metadata(self, config: Config, stored: Stored) -> Fields:
        kinds, shapes = config["layer_types"], stored.shapes
        storing = [layer for layer in range(len(kinds)) if f"blk.{layer}.attn_k.weight" in shapes]
        dims = {kinds[layer]: shapes[f"blk.{layer}.attn_k_norm.weight"][0] for layer in storing}
        heads = {kinds[i]: shapes[f"blk.{i}.attn_k.weight"][0] // dims[kinds[i]] for i in storing}
        if len(storing) < 2 or SLIDING not in kinds:
            raise UnsupportedError(
                "llama.cpp's gemma4 needs a sliding and a full layer that store their keys"
            )
        return super().metadata({**config, "head_dim": dims[FULL]}, stored) | {
            "feed_forward_length": [shapes[f"blk.{i}.ffn_up.weight"][0] for i in range(len(kinds))],
            "attention.head_count_kv": [heads[kind] for kind in kinds],
            "attention.shared_kv_layers": len(kinds) - len(storing),
            "embedding_length_per_layer_input": shapes.get("per_layer_proj_norm.weight", (0,))[0],
            **dict.fromkeys(
                ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"),
                dims[SLIDING],
            ),
        }

    def config(self, metadata: Metadata, stored: Stored) -> Fields:
        config = super().config(metadata, stored)
        kinds, shared = config["layer_types"], metadata.count("attention.shared_kv_layers", 0, least=0)
        if shared and kinds[:-shared][-2:] != [SLIDING, FULL]:
            raise UnsupportedError(
                "in llama.cpp's gemma4, the layers that share keys follow a sliding and a full one"
            )
        widths = metadata.by_layer("feed_forward_length", int, len(kinds))
        heads = metadata.by_layer("attention.head_count_kv", int, len(kinds))
        full = [layer for layer, kind in enumerate(kinds) if kind == FULL]
        own = {
            str(layer): {"head_dim": config["head_dim"], "num_key_value_heads": heads[layer]}
            for layer in full
        }
        return config | {
            "head_dim": metadata.count("attention.key_length_swa"),
            "num_key_value_heads": heads[kinds.index(SLIDING) if SLIDING in kinds else 0],
            "per_layer_config": own,
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "num_kv_shared_layers": shared,
            "attention_k_eq_v": any(f"blk.{layer}.attn_v.weight" not in stored.shapes for layer in full[:1]),
            "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input", int, 0),
            "vocab_size_per_layer_input": stored.shapes["token_embd.weight"][0],
        }
