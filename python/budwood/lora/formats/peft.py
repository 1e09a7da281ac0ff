"""Writing PEFT's keys and config, which diffusers also uses."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from budwood.io.atomic import write_json
from budwood.io.safetensors.writer import write_tensors
from budwood.lora.adapter import Adapter
from budwood.lora.algebra.lazy import LazyTensor
from budwood.lora.algebra.module import Module
from budwood.lora.formats.containers import CONFIG_FILE, WEIGHT_FILES
from budwood.lora.formats.keys import PEFT_PREFIX
from budwood.lora.names import matching_ends
from budwood.lora.targets.family import Family

_KEPT_PEFT_FIELDS = ("task_type", "lora_dropout", "fan_in_fan_out", "revision", "auto_mapping")

_T = TypeVar("_T")


@dataclass
class Spelling:
    """The tensors by key, the metadata and the config under which a convention stores some modules."""

    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    config: dict[str, Any] | None = None


def save_peft(folder: Path, adapter: Adapter) -> None:
    """Write a model's adapter as it is, with its own config's fields; equal adapters give equal bytes.

    Each of the two files is written atomically, and the folder's other files are left alone.
    """
    spelling = spell_peft(list(adapter.modules.values()), adapter, Family("unknown"))
    tensors = {key: tensor.read() for key, tensor in spelling.tensors.items()}
    write_tensors(folder / WEIGHT_FILES[0], tensors, {**adapter.metadata, "format": "pt"}, {})
    write_config(folder, {**(spelling.config or {}), **adapter.config})


def spell_peft(modules: Sequence[Module], source: Adapter, family: Family) -> Spelling:
    """PEFT's keys. Scales go into the config, so the factors are stored as they were."""
    rslora = bool(source.config.get("use_rslora"))
    factored = [module for module in modules if module.is_product]
    scales = {m.target.name: (m.rank, m.alpha_for(rslora=rslora)) for m in factored if m.rank}
    biased = any(module.adds_bias for module in factored)
    config = {
        **lora_config(scales),
        "base_model_name_or_path": source.base_model,
        "task_type": "CAUSAL_LM" if family.is_language_model else None,
        "fan_in_fan_out": family.name == "GPT-2",
        **{name: source.config[name] for name in _KEPT_PEFT_FIELDS if name in source.config},
        "use_rslora": rslora,
        "use_dora": any(module.is_dora for module in modules),
    }
    if replaced := [module.target.name for module in modules if "set_weight" in module.tensors]:
        # PEFT wraps all of a classifier's head, and then refuses a list that names its parts.
        wrapped = source.config.get("modules_to_save") if config["task_type"] == "SEQ_CLS" else None
        config["modules_to_save"] = wrapped or replaced
    if biased:
        config["lora_bias"] = True
    if any("set_bias" in module.tensors and "set_weight" not in module.tensors for module in modules):
        config["bias"] = "all"
    spelling = Spelling(config=config)
    for module in modules:
        spelling.tensors |= peft_tensors(module, PEFT_PREFIX, module.target.name, 1.0, biased)
    return spelling


def peft_tensors(module: Module, prefix: str, path: str, fold: float, biased: bool) -> dict[str, LazyTensor]:
    """One module's tensors, with `fold` of its scale multiplied into B."""
    tensors, stem = {}, prefix + path
    inner = f"{stem}.base_layer" if module.is_product else stem
    for role, key in (
        ("base", f"{inner}.weight"),
        ("set_weight", f"{inner}.weight"),
        ("set_bias", f"{inner}.bias"),
    ):
        if role in module.tensors:
            tensors[key] = module.tensors[role]
    if not module.is_product:
        return tensors
    down, up = module.tensors["down"], module.tensors["up"]
    a, b = (up.transposed(), down.transposed()) if module.embedding else (down, up)
    key = "lora_embedding_{}" if module.embedding else "lora_{}.weight"
    tensors |= {f"{stem}.{key.format('A')}": a, f"{stem}.{key.format('B')}": b.scaled(fold)}
    if module.is_dora:
        size, kernel = module.tensors["magnitude"].size, [1] * (len(down.shape) - 2)
        shape = (1, size, *kernel) if kernel else (size,)
        tensors[f"{stem}.lora_magnitude_vector"] = module.tensors["magnitude"].reshaped(*shape)
    if biased and not module.embedding:  # `lora_bias` is all or nothing
        tensors[f"{stem}.lora_B.bias"] = added_bias(module).scaled(fold / (module.scale or 1))
    return tensors


def added_bias(module: Module) -> LazyTensor:
    """All that a module adds to its bias, as opposed to replacing it."""
    parts = [
        module.tensors[role].scaled(factor)
        for role, factor in (("up_bias", module.scale or 0), ("diff_b", 1))
        if role in module.tensors
    ]
    zeros = np.zeros(module.rows, np.float32)
    return LazyTensor("F32", zeros.shape, lambda: sum((part.read().ravel() for part in parts), zeros))


def lora_config(ranks_and_alphas: Mapping[str, tuple[int, float]]) -> dict[str, Any]:
    """A config with the commonest rank and alpha, and a pattern for each path that has another."""
    paths = sorted(ranks_and_alphas)
    ranks = {path: ranks_and_alphas[path][0] for path in paths}
    alphas = {path: _plain_number(ranks_and_alphas[path][1]) for path in paths}
    rank, alpha = _commonest(ranks, 8), _commonest(alphas, 8)
    # A pattern also matches any path that ends with it, unless it is anchored.
    suffixes = {end for found in matching_ends(paths, (p.partition(".")[2] for p in paths)) for end in found}
    keys = {path: "^" * (path in suffixes) + ".".join(map(re.escape, path.split("."))) for path in paths}
    return {
        "peft_type": "LORA",
        "inference_mode": True,
        "bias": "none",
        "target_modules": paths,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {keys[path]: own for path, own in ranks.items() if own != rank},
        "alpha_pattern": {keys[path]: own for path, own in alphas.items() if own != alpha},
    }


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    """Write a config with its fields sorted. Patterns keep their order, which matters."""
    write_json(folder / CONFIG_FILE, dict(sorted(config.items())))


def _commonest(values: Mapping[str, _T], default: _T) -> _T:
    return Counter(values.values()).most_common(1)[0][0] if values else default


def _plain_number(number: float) -> float:
    return round(number) if abs(number - round(number)) <= 1e-12 * abs(number) else number
