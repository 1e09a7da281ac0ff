"""llama.cpp's adapters, and the two things that set them apart: names, and the order of rows."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from budwood.errors import FormatError, InvalidArgumentError, UnsupportedError, import_extra
from budwood.io.atomic import copy_file
from budwood.io.dtypes import encode
from budwood.io.hub import find_config
from budwood.io.paths import StrPath, as_path
from budwood.io.text import read_json_object
from budwood.lora.adapter import Adapter, Problem
from budwood.lora.algebra.module import Module
from budwood.lora.algebra.reshaping import select_rows
from budwood.lora.names import Target, natural_order
from budwood.lora.text import some
from budwood.progress import ProgressCallback, tracked

_DECODER = {
    "token_embd": "model.embed_tokens",
    "output": "lm_head",
    **{f"blk.{{}}.attn_{x}": f"model.layers.{{}}.self_attn.{x}_proj" for x in "qkv"},
    "blk.{}.attn_output": "model.layers.{}.self_attn.o_proj",
    **{f"blk.{{}}.ffn_{x}": f"model.layers.{{}}.mlp.{x}_proj" for x in ("gate", "up", "down")},
}
_PHI3 = {
    **{name: path for name, path in _DECODER.items() if name != "blk.{}.ffn_gate"},
    "blk.{}.attn_qkv": "model.layers.{}.self_attn.qkv_proj",
    "blk.{}.ffn_up": "model.layers.{}.mlp.gate_up_proj",
}
_GPT2 = {
    "token_embd": "transformer.wte",
    "output": "lm_head",
    "blk.{}.attn_qkv": "transformer.h.{}.attn.c_attn",
    "blk.{}.attn_output": "transformer.h.{}.attn.c_proj",
    "blk.{}.ffn_up": "transformer.h.{}.mlp.c_fc",
    "blk.{}.ffn_down": "transformer.h.{}.mlp.c_proj",
}


class Architecture(NamedTuple):
    """One of llama.cpp's. `paths` gives transformers' name for each of its own, with `{}` for the block."""

    model_types: tuple[str, ...]
    paths: Mapping[str, str]
    interleaved: bool = False  # RoPE turns adjacent rows, not halves, so query and key rows are reordered


ARCHITECTURES = {
    "llama": Architecture(("llama", "mistral"), _DECODER, interleaved=True),
    "smollm3": Architecture(("smollm3",), _DECODER, interleaved=True),
    "granite": Architecture(("granite",), _DECODER, interleaved=True),
    "qwen2": Architecture(("qwen2",), _DECODER),
    "qwen3": Architecture(("qwen3",), _DECODER),
    "gemma": Architecture(("gemma",), _DECODER),
    "gemma2": Architecture(("gemma2",), _DECODER),
    "gemma3": Architecture(("gemma3_text",), _DECODER),
    "phi3": Architecture(("phi3",), _PHI3),
    "gpt2": Architecture(("gpt2",), _GPT2),
}

_TIED_BY_DEFAULT = ("gemma", "gemma2", "gemma3", "gpt2", "smollm3")

# The layers that RoPE follows, each with its head count's field in a config and in GGUF.
ROTATED = {
    "q_proj": ("num_attention_heads", "attention.head_count"),
    "k_proj": ("num_key_value_heads", "attention.head_count_kv"),
}


def translate(name: str, names: Mapping[str, str]) -> str | None:
    """Look a name up in a table whose entries have `{}` for the block's number."""
    index = re.search(r"(?<=\.)\d+(?=\.)", name)
    found = names.get(f"{name[: index.start()]}{{}}{name[index.end() :]}" if index else name)
    return found and found.format(index and index[0])


def interleaved_rows(rows: int, heads: int, name: str) -> np.ndarray:
    """For each of llama.cpp's query or key rows, which of transformers' it is."""
    if heads < 1 or rows % (2 * heads):
        raise FormatError(f"the {rows} rows of {name} do not divide among {heads} heads; is the base right?")
    return np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).ravel()


def head_counts(config: Mapping[str, Any]) -> dict[str, int]:
    """The heads of each rotated layer, as far as a model's config gives them."""
    counts = {
        layer: config.get(field) or config.get("num_attention_heads") for layer, (field, _) in ROTATED.items()
    }
    return {layer: count for layer, count in counts.items() if isinstance(count, int)}


def base_config(base: StrPath) -> dict[str, Any]:
    """The config of a model given by name, by folder or by a file in its folder."""
    return read_json_object(find_config(as_path(base).parent if as_path(base).is_file() else base))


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
    gguf = import_extra("gguf", "gguf")
    if base is None:
        raise InvalidArgumentError("GGUF needs the base model's architecture and head counts; pass --base")
    config = base_config(base)
    name = next((n for n, a in ARCHITECTURES.items() if config.get("model_type") in a.model_types), None)
    if name is None:
        known = ", ".join(
            kind for architecture in ARCHITECTURES.values() for kind in architecture.model_types
        )
        raise UnsupportedError(f"GGUF is written for {known}, and the base is {config.get('model_type')!r}")
    architecture, heads = ARCHITECTURES[name], head_counts(config)
    names = {path: own for own, path in architecture.paths.items()}
    if strangers := [module.name for module in modules if not translate(module.target.name, names)]:
        raise UnsupportedError(f"GGUF cannot express {some(strangers)}: {name} has no such layer to adapt")
    # llama.cpp has one tensor for both, and aborts when it applies the embedding's factors to the head.
    ends = [module.name for module in modules if module.embedding or module.target.name == "lm_head"]
    if ends and config.get("tie_word_embeddings", name in _TIED_BY_DEFAULT):
        raise UnsupportedError(
            f"GGUF cannot express {some(ends)}: this model's head is tied to its embedding, and llama.cpp "
            "cannot adapt either; use `budwood lora bake`"
        )

    alpha = float(np.float32(abs((modules[0].scale or 1) * (modules[0].rank or 1))))
    writer = gguf.GGUFWriter(None, name)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", alpha)
    if architecture.interleaved:  # llama.cpp ignores these; they let the rows be put back without the base
        for layer, count in heads.items():
            writer.add_uint32(f"{name}.{ROTATED[layer][1]}", count)
    for module in tracked(modules, "Writing", progress):
        product = module.stored_change().factored()
        down, up = product.down, product.up * np.float32(product.scale * len(product.down) / alpha)
        layer = module.target.path.rpartition(".")[2]
        if architecture.interleaved and layer in ROTATED:
            up = up[interleaved_rows(len(up), heads.get(layer, 0), module.name)]
        stem = translate(module.target.name, names)
        for suffix, values in zip("ab", (up, down.T) if module.embedding else (down, up), strict=True):
            stored = np.ascontiguousarray(encode(values, dtype))
            writer.add_tensor(
                f"{stem}.weight.lora_{suffix}", stored, raw_dtype=gguf.GGMLQuantizationType[dtype]
            )

    with tempfile.TemporaryDirectory() as folder:  # the library writes only to a path of its own
        draft = Path(folder) / "adapter.gguf"
        writer.write_header_to_file(draft)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        copy_file(draft, path)
