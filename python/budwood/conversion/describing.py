"""A model's settings as GGUF's metadata, checked by building the model that llama.cpp would run from them."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from budwood.errors import UnsupportedError
from budwood.io.gguf.architectures.base import FULL, SLIDING, Architecture, Array, Stored
from budwood.io.gguf.metadata import Fields
from budwood.io.gguf.model import model_config
from budwood.io.gguf.rope import rope_tensors
from budwood.models.architectures import build
from budwood.models.causal_lm import CausalLM
from budwood.models.config import Config
from budwood.models.decoder import DecoderLM
from budwood.models.rope import Rotary, rope_settings

# The config's name for each attribute of a spec. Not every spec has all of them.
_FIELDS = {
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "context_length": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "layer_types": "layer_types",
    "dense_layers": "num_dense_layers",
    "key_heads": "linear_num_key_heads",
    "key_dim": "linear_key_head_dim",
    "value_heads": "linear_num_value_heads",
    "taps": "linear_conv_kernel_dim",
}


def resolved_config(model: CausalLM) -> Fields:
    """The model's config in one spelling, with nothing left to a default or a rule."""
    if not isinstance(model, DecoderLM):
        return dict(model.config)
    config, spec = model.config, model.describe(model.config)
    rope = {FULL: dict(rope_settings(config)), SLIDING: dict(rope_settings(config, local=True))}
    if (rotary := _full_rotary(model)) and rotary.long_from:
        rope[FULL] |= {"rope_type": "longrope", "attention_factor": rotary.scale}
    return {
        **config,
        "layer_types": [SLIDING if window else FULL for window in spec.windows],
        "sliding_window": max(spec.windows),
        "rope_parameters": rope,
        "num_experts": config.get("num_local_experts") or config.get("num_experts"),
        "shared_expert_intermediate_size": spec.mlp_width,
        **{field: getattr(spec, name) for name, field in _FIELDS.items() if hasattr(spec, name)},
    }


def _full_rotary(model: DecoderLM) -> Rotary | None:
    spec = model.describe(model.config)
    by_window = sorted(zip(spec.windows, spec.rotaries, strict=True), key=lambda pair: pair[0])
    return next((rotary for _, rotary in by_window if rotary), None)


def rope_factors(model: CausalLM, config: Mapping[str, Any]) -> dict[str, Array]:
    """The tensors that scale its RoPE."""
    rotary = _full_rotary(model) if isinstance(model, DecoderLM) else None
    return rope_tensors(config["rope_parameters"][FULL], rotary.frequencies.numpy()) if rotary else {}


def model_fields(
    model: CausalLM, config: Mapping[str, Any], architecture: Architecture, stored: Stored
) -> Fields:
    """The keys under the architecture's name. Whatever they would lose is refused."""
    prefix = architecture.name
    fields = {f"{prefix}.{key}": value for key, value in architecture.metadata(config, stored).items()}
    if not isinstance(model, DecoderLM):
        return fields
    again = build(Config(model_config(architecture, fields, stored), "the GGUF metadata"), model.folder)
    assert isinstance(again, DecoderLM)
    ours, theirs = vars(model.describe(model.config)), vars(again.describe(again.config))
    lost = [name for name in ours if name in theirs and not _same(ours[name], theirs[name])]
    if lost == ["windows"] and not any(theirs["windows"]):  # which changes nothing within one window
        if (window := config["sliding_window"]) < model.context_length:
            message = (
                f"llama.cpp has no sliding window for {prefix}, so the context is cut to {window:,} tokens"
            )
            warnings.warn(message, stacklevel=3)
            fields[f"{prefix}.context_length"] = window
    elif lost:
        raise UnsupportedError(
            f"GGUF cannot express this {model.model_type} model: llama.cpp's {prefix} would run it with "
            f"other values of {', '.join(lost)}"
        )
    return fields


def _same(ours: Any, theirs: Any) -> bool:
    """Equal, to the precision of f32."""
    if isinstance(ours, Rotary) and isinstance(theirs, Rotary):
        return _same(*([r.scale, r.long_from, r.frequencies.numpy().tolist()] for r in (ours, theirs)))
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-4)
    return bool(ours == theirs)
