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

_LONG_ROPE = {"rope_factors_short.weight": "short_factor", "rope_factors_long.weight": "long_factor"}

_LLAMA3_CONTEXT = 8192
_STILL = 1e30  # the factor of a pair that does not turn

_Array = NDArray[np.float32]


def write_rope(rope: Mapping[str, Any], head_dim: int) -> Fields:
    """The keys under `rope.`. The types that have none are tensors: see `rope_tensors`."""
    kind, original = rope["rope_type"], int(rope["original_max_position_embeddings"])
    share = 1 if kind == "proportional" else rope.get("partial_rotary_factor") or 1
    fields = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": int(head_dim * share)}
    if kind in ("linear", "yarn"):
        factor = rope.get("factor", rope["max_position_embeddings"] / original)
        fields |= {"rope.scaling.type": kind, "rope.scaling.factor": float(factor)}
    if kind in ("yarn", "longrope"):
        fields["rope.scaling.original_context_length"] = original
    if kind == "longrope":
        fields["rope.scaling.attn_factor"] = float(rope["attention_factor"])
    return fields


def rope_tensors(rope: Mapping[str, Any], frequencies: _Array) -> dict[str, _Array]:
    """The factors by which these frequencies are slower than the plain ones."""
    if rope["rope_type"] == "longrope":
        return {name: np.array(rope[field], np.float32) for name, field in _LONG_ROPE.items()}
    if rope["rope_type"] not in ("llama3", "proportional"):
        return {}
    plain = float(rope["rope_theta"]) ** -(np.arange(len(frequencies)) / len(frequencies))
    factors = np.divide(plain, frequencies, out=np.full_like(plain, _STILL), where=frequencies > 0)
    return {FACTORS: np.where(abs(factors - 1) < 1e-6, 1, factors).astype(np.float32)}


def read_rope(metadata: Metadata, head_dim: int, tensors: Mapping[str, _Array]) -> Fields:
    """The `rope_parameters` of an architecture's metadata."""
    rope: Fields = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base", float, 10_000.0)}
    if (rotated := metadata.count("rope.dimension_count", head_dim)) != head_dim:
        rope["partial_rotary_factor"] = _share(rotated, head_dim)
    kind = metadata.get("rope.scaling.type", str, "linear")
    factor = metadata.get("rope.scaling.factor", float, metadata.get("rope.scale_linear", float, 0.0))
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise UnsupportedError(f"RoPE scaling of the type {excerpt(kind)} is not read")
    if kind in ("linear", "yarn") and factor not in (0, 1):
        rope |= {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            original = metadata.count(
                "rope.scaling.original_context_length", metadata.count("context_length")
            )
            rope["original_max_position_embeddings"] = original
    for name, factors in tensors.items():
        if factors.shape != (rotated // 2,) or not np.isfinite(factors).all() or not (factors > 0).all():
            raise FormatError(f"{excerpt(name)} must hold {rotated // 2} positive numbers")
    if tensors.keys() == _LONG_ROPE.keys():
        rope |= {field: tensors[name].tolist() for name, field in _LONG_ROPE.items()}
        rope |= {
            "rope_type": "longrope",
            "attention_factor": metadata.get("rope.scaling.attn_factor", float, 1.0),
        }
    elif tensors.keys() - {FACTORS}:
        raise UnsupportedError(f"RoPE's factors in {excerpt(min(tensors))} are not read")
    elif tensors and (tensors[FACTORS] != 1).any():
        rope |= _as_proportional(tensors[FACTORS]) or _as_llama3(tensors[FACTORS].astype(np.float64), rope)
    return rope


def _as_proportional(factors: _Array) -> Fields | None:
    turning = int((factors == 1).sum())
    if not turning or not (factors[turning:] > 1e20).all():
        return None
    return {"rope_type": "proportional", "partial_rotary_factor": _share(turning, len(factors))}


def _share(part: int, whole: int) -> float:
    """The fraction that gives `part` again, when its product with `whole` is rounded down."""
    return part / whole if int(part / whole * whole) == part else math.nextafter(part / whole, 1)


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
    raise UnsupportedError(
        f"{FACTORS} scales RoPE in another way than Llama 3 or Gemma 4 does, which is not read"
    )
