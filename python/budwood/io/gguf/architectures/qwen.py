"""Qwen, from 2 to 3.5."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from budwood.errors import FormatError
from budwood.io.gguf.architectures.base import (
    EXPERT_COUNTS,
    FULL,
    Architecture,
    Array,
    Config,
    Order,
    Stored,
    blocks,
    experts,
)
from budwood.io.gguf.metadata import Fields, Metadata

_LINEAR = "linear_attention"
_EXPERTS = experts("mlp", "gate_proj", "up_proj", "down_proj")


class Qwen2(Architecture):
    """llama.cpp rotates halves here, as transformers does."""

    name = "qwen2"
    model_types: ClassVar[tuple[str, ...]] = ("qwen2",)
    interleaved = False


class Qwen3(Qwen2):
    """Its head norms are in Llama's table."""

    name = "qwen3"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3",)


class Qwen3Moe(Qwen3):
    """Every layer has experts, whose weights sum to 1."""

    name = "qwen3moe"
    model_types = ("qwen3_moe",)
    paths: ClassVar = {**Qwen3.paths, **_EXPERTS}
    counts = EXPERT_COUNTS

    def config(self, metadata: Metadata, stored: Stored) -> Fields:
        return super().config(metadata, stored) | {"norm_topk_prob": True}


class Qwen35(Qwen3):
    """Gated DeltaNet, under the names of state-space models.

    A checkpoint has the value heads of each key head together. GGUF has the first of each, then the second.
    """

    name = "qwen35"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_text", "qwen3_5")
    paths: ClassVar[Mapping[str, str]] = {
        **{name: path for name, path in Qwen3.paths.items() if name != "blk.{}.ffn_norm"},
        "blk.{}.ssm_dt.bias": "model.layers.{}.linear_attn.dt_bias",
        **blocks(
            post_attention_norm="post_attention_layernorm",
            attn_qkv="linear_attn.in_proj_qkv",
            attn_gate="linear_attn.in_proj_z",
            ssm_alpha="linear_attn.in_proj_a",
            ssm_beta="linear_attn.in_proj_b",
            ssm_a="linear_attn.A_log",
            ssm_conv1d="linear_attn.conv1d",
            ssm_norm="linear_attn.norm",
            ssm_out="linear_attn.out_proj",
        ),
    }
    counts: ClassVar[Mapping[str, str]] = {
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    }

    def metadata(self, config: Config, stored: Stored) -> Fields:
        fields = super().metadata(config, stored)
        pairs, kinds = fields["rope.dimension_count"] // 2, config["layer_types"]
        return fields | {
            "ssm.inner_size": fields["ssm.time_step_rank"] * fields["ssm.state_size"],
            "full_attention_interval": [*kinds, FULL].index(FULL) + 1,
            # Three axes take the pairs by turns.
            "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
        }

    def config(self, metadata: Metadata, stored: Stored) -> Fields:
        config, period = super().config(metadata, stored), metadata.count("full_attention_interval", 4)
        return config | {
            "linear_value_head_dim": config["linear_key_head_dim"],
            "partial_rotary_factor": config["rope_parameters"].get("partial_rotary_factor", 1.0),
            "layer_types": [
                _LINEAR if (i + 1) % period else FULL for i in range(config["num_hidden_layers"])
            ],
        }

    def row_order(self, name: str, rows: int, config: Config) -> Order | None:
        layer = name.partition(".linear_attn.")[2].removesuffix(".weight")
        if layer in ("", "norm", "out_proj"):
            return None
        keys = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
        return _value_order(name, rows, config, start=keys if layer in ("in_proj_qkv", "conv1d") else 0)

    def converts(self, name: str, config: Config) -> bool:
        if name.endswith("linear_attn.out_proj.weight"):
            return bool(config["linear_num_key_heads"] != config["linear_num_value_heads"])
        return name.endswith((".A_log", "norm.weight")) and not name.endswith("linear_attn.norm.weight")

    def moved_columns(self, name: str, config: Config) -> int:
        return int(config["linear_value_head_dim"]) if name.endswith("out_proj.weight") else 1

    def to_file(self, name: str, values: Array, config: Config) -> Array:
        if name.endswith("out_proj.weight"):
            return values[..., _value_order(name, values.shape[-1], config)]
        return -np.exp(values) if name.endswith("A_log") else values + 1

    def to_model(self, name: str, values: Array, config: Config) -> Array:
        if name.endswith("out_proj.weight"):
            return values[..., np.argsort(_value_order(name, values.shape[-1], config))]
        return np.log(np.maximum(-values, np.float32(1e-37))) if name.endswith("A_log") else values - 1


def _value_order(name: str, size: int, config: Config, start: int = 0) -> Order:
    """GGUF's order along an axis on which the value heads lie from `start` to the end."""
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if size <= start or (size - start) % values or values % keys:
        raise FormatError(f"{name} does not divide among {values} value heads and {keys} key heads")
    tiled = np.arange(start, size).reshape(keys, values // keys, -1).swapaxes(0, 1)
    return np.concatenate([np.arange(start), tiled.ravel()])


class Qwen35Moe(Qwen35):
    """With a shared expert beside the routed ones."""

    name = "qwen35moe"
    model_types = ("qwen3_5_moe_text", "qwen3_5_moe")
    paths: ClassVar = {
        **Qwen35.paths,
        **_EXPERTS,
        **blocks(
            ffn_gate_inp_shexp="mlp.shared_expert_gate",
            ffn_gate_shexp="mlp.shared_expert.gate_proj",
            ffn_up_shexp="mlp.shared_expert.up_proj",
            ffn_down_shexp="mlp.shared_expert.down_proj",
        ),
    }
    counts: ClassVar = {
        **Qwen35.counts,
        **EXPERT_COUNTS,
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    }
