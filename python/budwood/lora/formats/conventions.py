"""The keys, metadata and config under which kohya, diffusers and cloneofsimo store modules."""

import json
from collections.abc import Sequence

import numpy as np

from budwood.lora.adapter import Adapter
from budwood.lora.algebra.lazy import LazyTensor
from budwood.lora.algebra.module import Module
from budwood.lora.formats.keys import EMBEDDED_CONFIG_KEY, PATHS_KEY
from budwood.lora.formats.peft import Spelling, added_bias, lora_config, peft_tensors
from budwood.lora.names import parse_target
from budwood.lora.targets.family import Family
from budwood.lora.targets.layouts import original_sdxl_path
from budwood.lora.targets.renaming import denoiser_of, fused_for_flux, with_diffusers_names

_KOHYA_SUFFIXES = {"down": "lora_down.weight", "up": "lora_up.weight", "mid": "lora_mid.weight"}


def spell_diffusers(modules: Sequence[Module], source: Adapter, family: Family) -> Spelling:
    """diffusers' keys. Many loaders of these ignore alphas, so every scale is folded into its up factor."""
    architecture, _ = denoiser_of(modules)
    denoiser = "unet." if architecture == "unet" else "transformer."
    spelling, ranks = Spelling(), dict[str, dict[str, tuple[int, float]]]()
    biased = any(module.adds_bias for module in modules)
    for module in modules:
        component, path, _ = module.target
        if component:
            prefix = f"{component}."
        else:  # A language model has no components, so it gets a prefix only if its name looks like one.
            is_image_model = architecture or (family.name != "unknown" and not family.is_language_model)
            had_prefix = module.name.startswith(("unet.", "transformer.")) and module.name != path
            needs_one = is_image_model or parse_target(path).path != path
            prefix = module.name.removesuffix(path) if had_prefix else denoiser if needs_one else ""
        spelling.tensors |= peft_tensors(module, prefix, path, module.scale or 0, biased)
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


def spell_kohya(modules: Sequence[Module], source: Adapter, family: Family) -> Spelling:
    """The keys of kohya's scripts and LyCORIS, with the layer names that they use for each family."""
    spelling, paths = Spelling(), {}
    for stem, module in _kohya_names(modules, family):
        if module.target.dotted and parse_target(stem).path != module.target.path:
            paths[stem] = module.target.path
        # Alpha can say neither a scale of zero nor that of a module with no rank.
        folded = module.scale == 0 or (not module.rank and module.scale != 1)
        tensors = dict((module.scaled(module.scale or 0) if folded else module).tensors)
        if module.rank:
            alpha = np.array((module.scale or 0) * module.rank, np.float32)
            tensors["alpha"] = LazyTensor.of(alpha if alpha else np.array(module.rank, np.float32))
        if tensors.pop("up_bias", None):
            tensors["diff_b"] = added_bias(module)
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
    architecture, original = denoiser_of(modules)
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
