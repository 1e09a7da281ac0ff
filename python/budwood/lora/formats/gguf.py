"""llama.cpp's adapters, and the two things that set them apart: names, and the order of rows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from budwood.errors import InvalidArgumentError, UnsupportedError
from budwood.io.gguf.architectures import ARCHITECTURES, architecture_of
from budwood.io.gguf.architectures.base import ROTATED, head_counts, interleaved_rows, translate
from budwood.io.gguf.metadata import Fields
from budwood.io.gguf.reader import is_gguf
from budwood.io.gguf.writer import PlannedTensor, write_file
from budwood.io.hub import find_config
from budwood.io.paths import StrPath, as_path
from budwood.io.text import read_json_object
from budwood.lora.adapter import Adapter, Problem
from budwood.lora.algebra.module import Module
from budwood.lora.algebra.reshaping import select_rows
from budwood.lora.names import Target, natural_order
from budwood.progress import ProgressCallback, tracked
from budwood.wording import some


def base_config(base: StrPath) -> dict[str, Any]:
    """The config of a model given by name, by folder, by a file in its folder or as a GGUF file."""
    in_folder = as_path(base).is_file() and not is_gguf(as_path(base))
    return read_json_object(find_config(as_path(base).parent if in_folder else base))


def with_model_names(adapter: Adapter, base: StrPath | None) -> Adapter:
    """A GGUF adapter under transformers' names and order of rows, as far as those can be known."""
    name = adapter.metadata.get("general.architecture", "")
    if any(key.startswith("adapter.alora") for key in adapter.metadata):
        return _obstructed(adapter, "it is an activated LoRA, which applies only after certain tokens")
    if name not in ARCHITECTURES:
        return _obstructed(adapter, f"Budwood does not know the layers of the GGUF architecture {name!r}")
    architecture = ARCHITECTURES[name]
    stored = {layer: adapter.metadata.get(f"{name}.{key}", "") for layer, (_, key) in ROTATED.items()}
    heads = {layer: int(count) for layer, count in stored.items() if count.isdecimal() and len(count) < 9}
    if architecture.interleaved and base is not None:
        heads = head_counts(base_config(base)) | heads
    if reordered := [
        path
        for module in adapter.modules.values()
        if ".linear_attn." in (path := translate(module.name, architecture.paths) or "")
    ]:
        return _obstructed(adapter, f"llama.cpp orders the heads of {some(reordered)} in its own way")
    modules = {}
    for module in adapter.modules.values():
        path = translate(module.name, architecture.paths) or module.name
        layer = path.rpartition(".")[2]
        if architecture.interleaved and layer in ROTATED and not module.fault:
            if layer not in heads:
                reason = "its query and key rows are in llama.cpp's order, which takes the base's head counts"
                return _obstructed(adapter, f"{reason} to undo; pass --base")
            module = select_rows(module, np.argsort(interleaved_rows(module.rows, heads[layer], path)))
        modules[path] = module.renamed(Target("", path))
    return adapter.with_modules(modules[path] for path in sorted(modules, key=natural_order))


def _obstructed(adapter: Adapter, reason: str) -> Adapter:
    if not adapter.modules:
        return adapter
    problems = (*adapter.problems, Problem("warning", "gguf-names", reason))
    return replace(adapter, problems=problems, obstacles=(*adapter.obstacles, reason))


def write_gguf(
    path: Path, modules: Sequence[Module], base: StrPath | None, dtype: str, progress: ProgressCallback | None
) -> None:
    """Write plain pairs of factors.

    One alpha serves every module, so each module's departure from the first's is folded into its up factor.
    """
    if base is None:
        raise InvalidArgumentError("GGUF needs the base model's architecture and head counts; pass --base")
    config = base_config(base)
    architecture, heads = architecture_of(config.get("model_type")), head_counts(config)
    name = architecture.name
    names = {path: own for own, path in architecture.paths.items()}
    if strangers := [module.name for module in modules if not translate(module.target.name, names)]:
        raise UnsupportedError(f"GGUF cannot express {some(strangers)}: {name} has no such layer to adapt")
    if reordered := [module.name for module in modules if ".linear_attn." in module.name]:
        raise UnsupportedError(
            f"llama.cpp orders the heads of {some(reordered)} in its own way; use `budwood export`"
        )
    # llama.cpp has one tensor for both, and aborts when it applies the embedding's factors to the head.
    ends = [module.name for module in modules if module.embedding or module.target.name == "lm_head"]
    if ends and config.get("tie_word_embeddings", architecture.tied_by_default):
        raise UnsupportedError(
            f"GGUF cannot express {some(ends)}: this model's head is tied to its embedding, and llama.cpp "
            "cannot adapt either; use `budwood lora bake`"
        )

    alpha = float(np.float32(abs((modules[0].scale or 1) * (modules[0].rank or 1))))
    fields: Fields = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": alpha}
    if architecture.interleaved:  # llama.cpp ignores these; they let the rows be put back without the base
        fields |= {f"{name}.{ROTATED[layer][1]}": count for layer, count in heads.items()}
    tensors = {}
    for module in tracked(modules, "Writing", progress):
        product = module.stored_change().factored()
        down, up = product.down, product.up * np.float32(product.scale * len(product.down) / alpha)
        layer = module.target.path.rpartition(".")[2]
        if architecture.interleaved and layer in ROTATED:
            up = up[interleaved_rows(len(up), heads.get(layer, 0), module.name)]
        stem = translate(module.target.name, names)
        for suffix, values in zip("ab", (up, down.T) if module.embedding else (down, up), strict=True):
            tensors[f"{stem}.weight.lora_{suffix}"] = PlannedTensor(dtype, values.shape, values.view)
    write_file(path, name, fields, tensors)
