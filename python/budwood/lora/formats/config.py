"""What a PEFT or MLX config says: each module's scale, and whether the tensors agree with it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from budwood.errors import FormatError
from budwood.lora.adapter import Problem
from budwood.lora.algebra.module import Module
from budwood.lora.formats.patterns import first_end_matches, first_matches
from budwood.lora.names import ending_in, matching_ends
from budwood.wording import counted, some

Config = Mapping[str, Any]

# Options under which an adapter is more than a sum of weight changes, and why.
_OBSTACLES = {
    "alora_invocation_tokens": "applies only after certain tokens",
    "layer_replication": "repeats the base model's layers",
    "target_parameters": "adapts stacked experts",
    "trainable_token_indices": "trains single rows of the embedding",
    "use_qalora": "pools the inputs",
    "use_bdlora": "has block-diagonal factors",
    "arrow_config": "routes between several adapters",
    "kasa_config": "alters the base weights",
}
_BASE_ALTERING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_COMPUTED_TYPES = ("LORA", "LOHA", "LOKR")


class Setting(NamedTuple):
    """The rank and alpha that a config gives one module."""

    rank: float
    alpha: float
    rslora: bool
    field: str

    def scale(self, rank: int) -> tuple[float, str]:
        """The scale at the tensors' own rank, and how it came about."""
        if self.rslora:
            return self.alpha / math.sqrt(rank), f"config {self.field} / sqrt(rank)"
        return self.alpha / rank, f"config {self.field} / rank"


def is_mlx(config: Config) -> bool:
    """Whether mlx-lm wrote this config."""
    return "peft_type" not in config and ("lora_parameters" in config or "fine_tune_type" in config)


def mlx_setting(config: Config) -> tuple[float | None, float]:
    """The rank, if given, and the scale, which MLX does not divide by the rank."""
    parameters = _mapping(config, "lora_parameters")
    rank = _number(parameters["rank"], "rank") if "rank" in parameters else None
    return rank, _number(parameters.get("scale", 20.0), "scale")


def foreign_kind(config: Config) -> str | None:
    """The name of a PEFT method whose arithmetic Budwood does not have."""
    method = str(config.get("peft_type") or "LORA").strip().upper()
    if method not in _COMPUTED_TYPES:
        return method.lower()
    return "stacked-experts" if config.get("target_parameters") else None


def settings(config: Config, paths: Sequence[str]) -> list[Setting]:
    """Each path's rank and alpha, with the two patterns applied independently, as PEFT does."""
    alpha_field = "lora_alpha" if "lora_alpha" in config or "alpha" not in config else "alpha"
    rank, alpha = _number(config.get("r", 8), "r"), _number(config.get(alpha_field, 8), alpha_field)
    rslora = bool(config.get("use_rslora"))
    return [
        Setting(
            rank if own_rank is None else own_rank,
            alpha if own_alpha is None else own_alpha,
            rslora,
            alpha_field if own_alpha is None else "alpha_pattern",
        )
        for own_rank, own_alpha in zip(
            _overrides(config, "rank_pattern", paths), _overrides(config, "alpha_pattern", paths), strict=True
        )
    ]


def obstacles(config: Config) -> Iterator[str]:
    """The active options that a plain weight change cannot stand for."""
    for option, effect in _OBSTACLES.items():
        if config.get(option):
            yield f"its config sets `{option}`, so it {effect} and is not a plain LoRA"
    init = config.get("init_lora_weights")
    if isinstance(init, str) and init.lower().startswith(_BASE_ALTERING_INITS):
        yield (
            f"its config sets `init_lora_weights` to {init!r}, which alters the base weights, so it is wrong "
            "on the original model; save it from PEFT with `path_initial_model_for_weight_conversion`"
        )


def contradictions(config: Config, modules: Sequence[Module]) -> Iterator[Problem]:
    """Where a PEFT config's switches and targets disagree with the tensors."""
    factored = [module for module in modules if module.is_product]
    for option, role, what in (("use_dora", "magnitude", "magnitude"), ("lora_bias", "up_bias", "bias")):
        wanted = bool(config.get(option))
        if wrong := [module.name for module in factored if (role in module.tensors) != wanted]:
            message = (
                f"the config has `{option}` {str(wanted).lower()}, but there is {'no' if wanted else 'a'}"
            )
            yield Problem(
                "error", "config", f"{message} {what} in {counted(len(wrong), 'module')}", (*wrong,)
            )
    paths = [module.target.path for module in factored]
    if config.get("ensure_weight_tying"):  # PEFT then adapts a tied head without naming it
        paths = [path for path in paths if path != "lm_head"]
    for field, ignored in _untargeted(config, paths):
        if ignored:
            message = f"the config's `{field}` leaves out {counted(len(ignored), 'module')}"
            yield Problem("error", "config", f"{message}, which PEFT would not load", tuple(ignored))
    names = _names(config, "target_modules")
    used = {name for found in matching_ends(names, (m.target.path for m in modules)) for name in found}
    if idle := [name for name in names if name not in used]:
        message = f"the config's `target_modules` names layers that have no tensors: {some(idle)}"
        yield Problem("warning", "config", message)


def _untargeted(config: Config, paths: list[str]) -> Iterator[tuple[str, list[str]]]:
    targets = config.get("target_modules")
    if targets and targets != "all-linear":
        chosen = _selected(config, "target_modules", paths)
        yield "target_modules", [path for path in paths if path not in chosen]
    excluded = _selected(config, "exclude_modules", paths)
    yield "exclude_modules", [path for path in paths if path in excluded]
    layers = config.get("layers_to_transform")
    if layers not in (None, []) and isinstance(targets, list):
        indices = layers if isinstance(layers, list) else [layers]
        permitted = "|".join(str(int(_number(index, "layers_to_transform"))) for index in indices)
        container = config.get("layers_pattern")
        containers = (
            [container] if container and isinstance(container, str) else _names(config, "layers_pattern")
        )
        # The atomic group commits to the first numbered container, which is the one PEFT reads.
        patterns = [
            rf"(?>(?:.*?\.)??(?:{name})\.(?=\d+\.))(?:{permitted})\..*" for name in containers or ["[^.]*"]
        ]
        found = first_matches(patterns, paths, field="layers_pattern")
        named = set(_names(config, "target_modules"))
        outside = [path for path, index in zip(paths, found, strict=True) if index is None]
        yield "layers_to_transform", [path for path in outside if path not in named]


def _selected(config: Config, field: str, paths: list[str]) -> set[str]:
    """The paths that a field picks: a string is a pattern for the whole path, and a list holds suffixes."""
    if isinstance(pattern := config.get(field), str):
        found = first_matches([pattern], paths, field=field)
        return {path for path, index in zip(paths, found, strict=True) if index is not None}
    return set(ending_in(_names(config, field), paths))


def _overrides(config: Config, field: str, paths: Sequence[str]) -> list[float | None]:
    patterns = _mapping(config, field)
    values = [_number(value, field) for value in patterns.values()]
    found = first_end_matches(list(patterns), paths, field=field)
    return [None if index is None else values[index] for index in found]


def _names(config: Config, field: str) -> list[str]:
    value = config.get(field)
    if value is None or isinstance(value, str):
        return []
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise FormatError(f"the config's `{field}` must be a list of names or a pattern, not {value!r:.60}")
    return value


def _mapping(config: Config, field: str) -> Config:
    value = config.get(field) or {}
    if not isinstance(value, dict):
        raise FormatError(f"the config's `{field}` must be a JSON object, not {value!r:.60}")
    return value


def _number(value: Any, field: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e30:
        raise FormatError(f"the config's `{field}` must be a finite number, not {value!r:.60}")
    return value
