"""Rotary position embeddings: each type's frequencies, from either layout of config.json.

The arithmetic is f32, in transformers' order: a frequency's rounding error is multiplied by the position.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from budwood import _core
from budwood.errors import UnsupportedError
from budwood.models.config import Config
from budwood.tensors import Tensor

_Floats = NDArray[np.floating]


@dataclass(frozen=True, eq=False)
class Rotary:
    """One way to rotate queries and keys. Layers that share an instance share each pass's table."""

    frequencies: Tensor
    scale: float
    context_length: int
    head_dim: int = 0  # if a head is wider than the part that turns
    long_from: int | None = None  # LongRoPE: a sequence of this length takes the second row of frequencies

    def table(self, batch: _core.Batch) -> Tensor:
        """The cosines and sines at the batch's positions."""
        if self.long_from is None:
            return _core.rotary_table(self.frequencies, batch, self.scale)
        return _core.long_rotary_table(self.frequencies, batch, self.scale, self.long_from - 1)


def _default(periods: _Floats, settings: Config) -> tuple[_Floats, float]:
    return 1 / periods, 1.0


def _linear(periods: _Floats, settings: Config) -> tuple[_Floats, float]:
    return 1 / periods / settings.number("factor"), 1.0


def _llama3(periods: _Floats, settings: Config) -> tuple[_Floats, float]:
    """Slow the waves that turn rarely within the original context, and leave the fast ones alone."""
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    if high < low:
        settings.reject("high_freq_factor", "at least low_freq_factor")
    frequencies = 1 / periods
    turns = settings.count("original_max_position_embeddings") / (2 * math.pi / frequencies)
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return (1 - kept) * frequencies / settings.number("factor") + kept * frequencies, 1.0


def _yarn(periods: _Floats, settings: Config) -> tuple[_Floats, float]:
    """As llama3, with a ramp that is linear in the dimension, and sharper attention."""
    original, pairs = settings.count("original_max_position_embeddings"), len(periods)
    factor = settings.number("factor", settings.count("max_position_embeddings") / original)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (times * 2 * math.pi)) / math.log(settings.number("rope_theta"))

    low = pair_that_turns(settings.number("beta_fast", 32))
    high = pair_that_turns(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    scale = magnitude(1)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        scale = magnitude(settings.number("mscale")) / magnitude(settings.number("mscale_all_dim"))
    frequencies = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept
    return frequencies, settings.number("attention_factor", scale)


def _proportional(periods: _Floats, settings: Config) -> tuple[_Floats, float]:
    """Only the fastest waves turn."""
    turning = int(settings.number("partial_rotary_factor", 1) * len(periods))
    return (np.arange(len(periods)) < turning) * (1 / periods) / np.float32(settings.number("factor", 1)), 1.0


def _longrope(periods: _Floats, settings: Config) -> tuple[_Floats, float]:
    """Each wave is slowed by its own factor: one within the original context, and another beyond it."""
    for name in ("short_factor", "long_factor"):
        given = settings.get(name)
        numbers = isinstance(given, list) and all(type(x) in (int, float) and 0 < x < 1e38 for x in given)
        if not numbers or len(settings[name]) != len(periods):
            settings.reject(name, f"a list of {len(periods)} positive numbers")
    settings.refuse("short_mscale", "long_mscale")
    original = settings.count("original_max_position_embeddings", least=2)
    factor = settings.number("factor", settings.count("max_position_embeddings") / original)
    scale = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    factors = np.array([settings["short_factor"], settings["long_factor"]], np.float32)
    return 1 / (factors * periods), settings.number("attention_factor", scale)


# "dynamic" is missing on purpose: its frequencies change with every token, and cached keys keep the old ones,
# so a token's result would depend on how its prompt was chunked.
_TYPES: dict[str, Callable[[_Floats, Config], tuple[_Floats, float]]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "proportional": _proportional,
    "longrope": _longrope,
}


def read_rotary(config: Config, head_dim: int, *, local: bool = False, partial: bool = False) -> Rotary:
    """The rotation that `config` describes; with `local`, that of the sliding-window layers.

    Only an architecture that is `partial` may turn just the start of each head.
    """
    settings = rope_settings(config, local)
    if (share := settings.number("partial_rotary_factor", 1)) > 1:
        settings.reject("partial_rotary_factor", "at most 1")
    turned = head_dim if settings["rope_type"] == "proportional" else int(head_dim * share)
    if turned != head_dim and not partial:
        raise UnsupportedError(f"{config.source}: a partial_rotary_factor other than 1 is not supported")
    if turned % 2 or not turned:
        config.reject("head_dim", "even" if turned == head_dim else "even when times partial_rotary_factor")
    if (theta := settings.number("rope_theta")) <= 1:
        settings.reject("rope_theta", "above 1")
    exponents = np.arange(0, turned, 2, dtype=np.float32) / np.float32(turned)
    periods = (theta ** exponents.astype(np.float64)).astype(np.float32)
    frequencies, scale = settings.choice("rope_type", _TYPES)(periods, settings)
    context_length = config.count("max_position_embeddings")
    if settings["rope_type"] == "yarn":  # users switch it on without raising max_position_embeddings
        stretched = settings.count("original_max_position_embeddings") * settings.number("factor", 1)
        context_length = max(context_length, int(stretched))
    long_from = settings.count("original_max_position_embeddings") + 1 if frequencies.ndim == 2 else None
    return Rotary(
        _core.from_buffer(frequencies, _core.DType.float32), scale, context_length, head_dim, long_from
    )


def rope_settings(config: Config, local: bool = False) -> Config:
    """Flatten `rope_parameters` (transformers 5) or `rope_theta` with `rope_scaling` (4) into one section."""
    parameters = config.section("rope_parameters")
    scaling = {} if local else dict(config.section("rope_scaling"))
    if "full_attention" in parameters or "sliding_attention" in parameters:
        given = {**parameters.section("sliding_attention" if local else "full_attention"), **scaling}
    else:
        given = scaling or ({} if local else dict(parameters))
    length = config.count("max_position_embeddings")
    outer = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_local_base_freq") if local else parameters.get("rope_theta"),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "max_position_embeddings": length,
        "original_max_position_embeddings": config.count("original_max_position_embeddings", length),
    }
    outer["rope_theta"] = outer["rope_theta"] or config.get("rope_theta")
    return Config(outer | {name: value for name, value in given.items() if value is not None}, config.source)
