"""The keys, metadata and config under which each safetensors convention stores a list of modules."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from budwood.lora.adapter import Adapter, LazyTensor, Module
from budwood.lora.algebra.reshaping import fused_for_flux, with_diffusers_names
from budwood.lora.formats.keys import PEFT_PREFIX
from budwood.lora.formats.peft import factor_keys, lora_config
from budwood.lora.formats.reading import EMBEDDED_CONFIG_KEY, PATHS_KEY
from budwood.lora.targets.family import Family
from budwood.lora.targets.layouts import find_architecture, original_sdxl_path
from budwood.lora.targets.names import parse_target

_KOHYA_SUFFIXES = {"down": "lora_down.weight", "up": "lora_up.weight", "mid": "lora_mid.weight"}
_KEPT_PEFT_FIELDS = ("task_type", "lora_dropout", "fan_in_fan_out", "revision", "auto_mapping")


@dataclass
class Spelling:
    """What to write."""

    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    config: dict[str, Any] | None = None


def spell_peft(modules: Sequence[Module], source: Adapter, family: Family) -> Spelling:
    """PEFT's keys. Scales go into the config, so the factors are stored as they were."""
    rslora = bool(source.config.get("use_rslora"))
    factored = [module for module in modules if module.is_product]
    scales = {
        module.target.name: (rank, (module.scale or 0) * (math.sqrt(rank) if rslora else rank))
        for module in factored
        if (rank := module.rank)
    }
    biased = any("up_bias" in module.tensors or "diff_b" in module.tensors for module in factored)
    config = {
        **lora_config(scales),
        "base_model_name_or_path": source.base_model,
        "task_type": "CAUSAL_LM" if family.is_language_model else None,
        "fan_in_fan_out": family.name == "GPT-2",
        **{name: source.config[name] for name in _KEPT_PEFT_FIELDS if name in source.config},
        "use_rslora": rslora,
        "use_dora": any(module.is_dora for module in modules),
        "modules_to_save": [m.target.name for m in modules if "set_weight" in m.tensors] or None,
    }
    if biased:
        config["lora_bias"] = True
    if any("set_bias" in module.tensors and "set_weight" not in module.tensors for module in modules):
        config["bias"] = "all"
    spelling = Spelling(config=config)
    for module in modules:
        spelling.tensors |= _peft_tensors(module, PEFT_PREFIX, module.target.name, 1.0, biased)
    return spelling


def spell_diffusers(modules: Sequence[Module], source: Adapter, family: Family) -> Spelling:
    """diffusers' keys. Many loaders of these ignore alphas, so every scale is folded into its up factor."""
    architecture, _ = find_architecture(m.target.path for m in modules if not m.target.component)
    denoiser = "unet." if architecture == "unet" else "transformer."
    spelling, ranks = Spelling(), dict[str, dict[str, tuple[int, float]]]()
    biased = any("up_bias" in module.tensors or "diff_b" in module.tensors for module in modules)
    for module in modules:
        component, path, _ = module.target
        if component:
            prefix = f"{component}."
        else:  # A language model has no components, so it gets a prefix only if its name looks like one.
            is_image_model = architecture or (family.name != "unknown" and not family.is_language_model)
            had_prefix = module.name.startswith(("unet.", "transformer.")) and module.name != path
            needs_one = is_image_model or parse_target(path).path != path
            prefix = module.name.removesuffix(path) if had_prefix else denoiser if needs_one else ""
        spelling.tensors |= _peft_tensors(module, prefix, path, module.scale or 0, biased)
        if module.rank:
            ranks.setdefault(prefix, {})[path] = (module.rank, module.rank)
    switches = {"use_dora": any(module.is_dora for module in modules), "lora_bias": biased}
    embedded = {
        prefix + name: value
        for prefix, members in ranks.items()
        for name, value in (lora_config(members) | switches).items()
    }
    spelling.metadata[EMBEDDED_CONFIG_KEY] = json.dumps(embedded)
    return spelling


def _peft_tensors(module: Module, prefix: str, path: str, fold: float, biased: bool) -> dict[str, LazyTensor]:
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
    tensors |= zip(
        factor_keys(path, embedding=module.embedding, prefix=prefix), (a, b.scaled(fold)), strict=True
    )
    if module.is_dora:
        size, kernel = module.tensors["magnitude"].size, [1] * (len(down.shape) - 2)
        shape = (1, size, *kernel) if kernel else (size,)
        tensors[f"{stem}.lora_magnitude_vector"] = module.tensors["magnitude"].reshaped(*shape)
    if biased and not module.embedding:  # `lora_bias` is all or nothing
        tensors[f"{stem}.lora_B.bias"] = _added_bias(module).scaled(fold / (module.scale or 1))
    return tensors


def _added_bias(module: Module) -> LazyTensor:
    """All that a module adds to its bias, as opposed to replacing it."""
    parts = [
        module.tensors[role].scaled(factor)
        for role, factor in (("up_bias", module.scale or 0), ("diff_b", 1))
        if role in module.tensors
    ]
    zeros = np.zeros(module.rows, np.float32)
    return LazyTensor("F32", zeros.shape, lambda: sum((part.read().ravel() for part in parts), zeros))


def spell_kohya(modules: Sequence[Module], source: Adapter, family: Family) -> Spelling:
    """The keys of kohya's scripts and LyCORIS, with the layer names that they use for each family."""
    spelling, paths = Spelling(), {}
    for stem, module in _kohya_names(modules, family):
        if module.target.dotted and parse_target(stem).path != module.target.path:
            paths[stem] = module.target.path
        tensors = dict(module.tensors)
        if module.rank:
            alpha = np.array((module.scale or 0) * module.rank, np.float32)
            tensors["alpha"] = LazyTensor.of(alpha if alpha else np.array(module.rank, np.float32))
        if module.scale == 0 or (not module.rank and module.scale != 1):  # alpha cannot say either
            role = next(role for role in ("up", "hada_w1_a", "lokr_w1", "lokr_w1_a") if role in tensors)
            tensors[role] = tensors[role].scaled(module.scale or 0)
        if tensors.pop("up_bias", None):
            tensors["diff_b"] = _added_bias(module)
        if magnitude := tensors.pop("magnitude", None):
            shape = [1] * max(len(module.shape or ()), len(magnitude.shape), 2)
            shape[module.magnitude_axis] = magnitude.size
            tensors["dora_scale"] = magnitude.reshaped(*shape)
        is_norm = module.algorithm == "full" and len(module.shape or ()) == 1
        suffixes = _KOHYA_SUFFIXES | ({"diff": "w_norm", "diff_b": "b_norm"} if is_norm else {})
        spelling.tensors |= {f"{stem}.{suffixes.get(role, role)}": tensor for role, tensor in tensors.items()}
    if paths:
        spelling.metadata[PATHS_KEY] = json.dumps(paths)
    return spelling


def _kohya_names(modules: Sequence[Module], family: Family) -> list[tuple[str, Module]]:
    if all(module.name.startswith(("lora_", "lycoris_")) and "." not in module.name for module in modules):
        return [(module.name, module) for module in modules]
    architecture, original = find_architecture(m.target.path for m in modules if not m.target.component)
    denoiser = "lora_unet_"
    if family.name == "SDXL":
        modules = [
            m if m.target.component else m.renamed(m.target._replace(path=original_sdxl_path(m.target.path)))
            for m in modules
        ]
    elif architecture == "unet":
        modules = with_diffusers_names(modules)
    elif architecture == "flux" and not original:
        fused = fused_for_flux(modules)
        modules, denoiser = (fused, denoiser) if fused else (modules, "lora_transformer_")
    components = {module.target.component for module in modules}
    one_encoder = family.name in ("SD1", "SD2") or (
        family.name == "unknown" and components <= {"", "text_encoder"}
    )
    prefixes = {
        "": denoiser,
        "text_encoder": "lora_te_" if one_encoder else "lora_te1_",
        "text_encoder_2": "lora_te2_",
        "text_encoder_3": "lora_te3_",
    }
    return [(prefixes[module.target.component] + module.target.flat[1], module) for module in modules]


def spell_cloneofsimo(modules: Sequence[Module], source: Adapter, family: Family) -> Spelling:
    """cloneofsimo's numbered keys, which only an adapter that already has them can be given."""
    spelling = Spelling()
    for module in modules:
        stem = f"{module.target.component or 'unet'}:{module.target.path}"
        spelling.tensors[f"{stem}:down"] = module.tensors["down"]
        spelling.tensors[f"{stem}:up"] = module.tensors["up"].scaled(module.scale or 0)
        spelling.metadata[f"{stem}:rank"] = str(module.rank)
    return spelling
