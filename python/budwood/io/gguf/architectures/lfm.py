"""Liquid's models: short convolutions, which GGUF marks as layers without KV heads."""

from collections.abc import Mapping
from typing import ClassVar

from budwood.errors import UnsupportedError
from budwood.io.gguf.architectures.base import (
    EXPERT_COUNTS,
    FULL,
    SLIDING,
    Architecture,
    Config,
    Stored,
    blocks,
    experts,
    read_windows,
    write_windows,
)
from budwood.io.gguf.metadata import Fields, Metadata

_CONV = "conv"
_SIGMOID = 2  # as the value of `expert_gating_func`
_SHARED = {
    "token_embd": "model.embed_tokens",
    "output": "lm_head",
    **blocks(
        attn_norm="operator_norm",
        attn_q="self_attn.q_proj",
        attn_k="self_attn.k_proj",
        attn_v="self_attn.v_proj",
        ffn_norm="ffn_norm",
        ffn_gate="feed_forward.w1",
        ffn_up="feed_forward.w3",
        ffn_down="feed_forward.w2",
        **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
    ),
}


class Lfm2(Architecture):
    """GGUF keeps the final norm's misleading name."""

    name = "lfm2"
    model_types: ClassVar[tuple[str, ...]] = ("lfm2",)
    paths: ClassVar[Mapping[str, str]] = {
        **_SHARED,
        "token_embd_norm": "model.embedding_norm",
        **blocks(
            attn_q_norm="self_attn.q_layernorm",
            attn_k_norm="self_attn.k_layernorm",
            attn_output="self_attn.out_proj",
        ),
    }
    counts: ClassVar[Mapping[str, str]] = {"shortconv.l_cache": "conv_L_cache"}
    interleaved = False
    tied_by_default = True

    def metadata(self, config: Config, stored: Stored) -> Fields:
        heads = [0 if kind == _CONV else config["num_key_value_heads"] for kind in config["layer_types"]]
        return super().metadata(config, stored) | {"attention.head_count_kv": heads}

    def config(self, metadata: Metadata, stored: Stored) -> Fields:
        config = self._attention(metadata, super().config(metadata, stored))
        heads = metadata.by_layer("attention.head_count_kv", int, config["num_hidden_layers"])
        return config | {
            "layer_types": [
                kind if count else _CONV for kind, count in zip(config["layer_types"], heads, strict=True)
            ],
            "norm_eps": config["rms_norm_eps"],
            "block_auto_adjust_ff_dim": False,
        }

    def _attention(self, metadata: Metadata, config: Fields) -> Fields:
        return config | {"layer_types": [FULL] * config["num_hidden_layers"]}


class Lfm2Moe(Lfm2):
    """The experts' weights sum to 1, and are not scaled."""

    name = "lfm2moe"
    model_types = ("lfm2_moe",)
    paths: ClassVar = {
        **Lfm2.paths,
        **experts("feed_forward", "w1", "w3", "w2"),
        "blk.{}.exp_probs_b.bias": "model.layers.{}.feed_forward.expert_bias",
    }
    counts: ClassVar = {**Lfm2.counts, **EXPERT_COUNTS}

    def metadata(self, config: Config, stored: Stored) -> Fields:
        routing = {"leading_dense_block_count": config["num_dense_layers"], "expert_gating_func": _SIGMOID}
        return super().metadata(config, stored) | routing

    def config(self, metadata: Metadata, stored: Stored) -> Fields:
        dense = metadata.get("leading_dense_block_count", int, 0)
        return super().config(metadata, stored) | {"num_dense_layers": dense}


class Lfm3(Lfm2):
    """llama.cpp requires its attention gate, and a layer that slides."""

    name = "lfm3"
    model_types = ("lfm3",)
    paths: ClassVar = {
        **_SHARED,
        "output_norm": "model.embedding_norm",
        **blocks(
            attn_q_norm="self_attn.q_norm",
            attn_k_norm="self_attn.k_norm",
            attn_output="self_attn.o_proj",
            attn_gate="self_attn.g_proj",
            post_attention_norm="post_operator_norm",
            post_ffw_norm="post_ffn_norm",
        ),
    }

    def metadata(self, config: Config, stored: Stored) -> Fields:
        if SLIDING not in config["layer_types"]:
            raise UnsupportedError("llama.cpp's lfm3 needs a layer with a sliding window")
        return write_windows(config, super().metadata(config, stored))

    def config(self, metadata: Metadata, stored: Stored) -> Fields:
        return super().config(metadata, stored) | {
            "use_sandwich_norm": "blk.0.post_ffw_norm.weight" in stored.shapes
        }

    def _attention(self, metadata: Metadata, config: Fields) -> Fields:
        return read_windows(metadata, config, 1)
