"""RoPE's settings in GGUF's metadata, and as transformers' `rope_parameters`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from budwood.errors import FormatError, UnsupportedError
from budwood.io.gguf.metadata import Fields, Metadata
from budwood.io.paths import excerpt

FACTORS = "rope_freqs.weight"  # a tensor that divides each frequency

_LLAMA3_CONTEXT = 8192


def rope_parameters(config: Mapping[str, Any], layer_type: str = "full_attention") -> Fields:
    """A layer's settings, from either layout of config.json."""
    given = config.get("rope_parameters") or {}
    if layer_type in given:
        given = given[layer_type]
    elif layer_type == "sliding_attention" and config.get("rope_local_base_freq"):
        given = {"rope_theta": config["rope_local_base_freq"]}
    if layer_type == "full_attention":
        given = {**given, **(config.get("rope_scaling") or {})}
    outer = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_theta"),
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1.0,
        "original_max_position_embeddings": config.get("original_max_position_embeddings")
        or config["max_position_embeddings"],
    }
    return outer | {name: value for name, value in given.items() if value is not None}


def write_rope(config: Mapping[str, Any], head_dim: int) -> Fields:
    """The keys under `rope.`. Llama 3's scaling has none: it is the tensor `FACTORS`."""
    rope = rope_parameters(config)
    fields = {
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(head_dim * rope["partial_rotary_factor"]),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        original = int(rope["original_max_position_embeddings"])
        factor = rope.get("factor", config["max_position_embeddings"] / original)
        fields |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(factor)}
        if rope["rope_type"] == "yarn":
            fields["rope.scaling.original_context_length"] = original
    return fields


def read_rope(metadata: Metadata, head_dim: int, factors: NDArray[np.float32] | None) -> Fields:
    """The `rope_parameters` of an architecture's metadata."""
    rope: Fields = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base", float, 10_000.0)}
    if (rotated := metadata.count("rope.dimension_count", head_dim)) != head_dim:
        rope["partial_rotary_factor"] = rotated / head_dim
    kind = metadata.get("rope.scaling.type", str, "linear")
    factor = metadata.get("rope.scaling.factor", float, metadata.get("rope.scale_linear", float, 0.0))
    if kind not in ("none", "linear", "yarn"):
        raise UnsupportedError(f"RoPE scaling of the type {excerpt(kind)} is not read")
    if kind != "none" and factor not in (0, 1):
        rope |= {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            original = metadata.count(
                "rope.scaling.original_context_length", metadata.count("context_length")
            )
            rope["original_max_position_embeddings"] = original
    if factors is not None and (factors != 1).any():
        if factors.shape != (rotated // 2,) or not np.isfinite(factors).all() or factors.min() <= 0:
            raise FormatError(f"{FACTORS} must hold {rotated // 2} positive numbers")
        rope |= _as_llama3(factors.astype(np.float64), rope)
    return rope


def _as_llama3(factors: NDArray[np.float64], rope: Fields) -> Fields:
    """The settings that give these factors. A frequency's unscaled share is linear in its turns."""
    if rope["rope_type"] == "default" and rope["rope_theta"] > 1 and (factor := factors.max()) > 1:
        turns = (
            _LLAMA3_CONTEXT / (2 * math.pi) / rope["rope_theta"] ** (np.arange(len(factors)) / len(factors))
        )
        kept = (1 / factors - 1 / factor) / (1 - 1 / factor)
        low, high = 1.0, 4.0
        if (ramp := (kept > 1e-6) & (kept < 1 - 1e-6)).sum() > 1:
            width, start = np.polyfit(kept[ramp], turns[ramp], 1)
            low, high = (float(f"{value:.5g}") for value in (start, start + width))
        if high > low and np.allclose(np.clip((turns - low) / (high - low), 0, 1), kept, atol=1e-4):
            return {
                "rope_type": "llama3",
                "factor": float(f"{factor:.6g}"),
                "low_freq_factor": low,
                "high_freq_factor": high,
                "original_max_position_embeddings": _LLAMA3_CONTEXT,
            }
    raise UnsupportedError(f"{FACTORS} scales RoPE in another way than Llama 3 does, which is not read")
