"""Reading llama.cpp's adapters, and the two things that set them apart: names, and the order of rows."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from budwood.errors import FormatError, import_extra
from budwood.io.hub import find_config
from budwood.io.paths import StrPath, as_path
from budwood.io.text import read_json_object
from budwood.lora.adapter import Adapter, LazyTensor, Problem
from budwood.lora.algebra.changes import Array
from budwood.lora.algebra.reshaping import select_rows
from budwood.lora.formats.containers import Container
from budwood.lora.targets.names import Target, natural_order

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


def open_gguf(path: Path) -> Container:
    """A GGUF file's tensors, with their axes in NumPy's order, and its short metadata as text."""
    gguf = import_extra("gguf", "gguf")
    _check_counts(path)
    try:
        reader = gguf.GGUFReader(path)
        metadata = {
            key: str(field.contents())
            for key, field in reader.fields.items()
            if not key.startswith("GGUF.") and len(field.data) <= 100
        }
    except (ValueError, IndexError, KeyError, OverflowError, RecursionError, TypeError) as error:
        raise FormatError(
            f"{path}: the GGUF file is damaged or cut short ({error}); download or copy it again"
        ) from None
    tensors = {}
    for tensor in reader.tensors:
        shape = tuple(int(size) for size in reversed(tensor.shape))
        tensors[tensor.name] = LazyTensor(tensor.tensor_type.name, shape, partial(_read, gguf, tensor, shape))
    return Container("gguf", tensors, metadata)


def with_model_names(adapter: Adapter, base: StrPath | None) -> Adapter:
    """A GGUF adapter under transformers' names and order of rows, as far as those can be known."""
    name = adapter.metadata.get("general.architecture", "")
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
    return replace(adapter, modules={path: modules[path] for path in sorted(modules, key=natural_order)})


def _obstructed(adapter: Adapter, reason: str) -> Adapter:
    if not adapter.modules:
        return adapter
    problems = (*adapter.problems, Problem("warning", "gguf-names", reason))
    return replace(adapter, problems=problems, obstacles=(*adapter.obstacles, reason))


def _read(gguf: Any, tensor: Any, shape: tuple[int, ...]) -> Array:
    try:
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
    except NotImplementedError:
        values = tensor.data  # the integer types and f64
        if values.size != np.prod(shape):
            raise FormatError(
                f"{tensor.name} has the type {tensor.tensor_type.name}, which is not read"
            ) from None
    return np.array(values, np.float32).reshape(shape)


def _check_counts(path: Path) -> None:
    """Walk the metadata once: the library trusts an array's length, and would loop for ever past the end."""
    widths = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
    string, array = 8, 9
    size = path.stat().st_size
    with path.open("rb") as file:

        def skip(count: int) -> None:
            if file.tell() + count > size:
                raise FormatError(f"{path}: the GGUF file is cut short or damaged; download or copy it again")
            file.seek(count, 1)

        def integer(width: int) -> int:
            skip(width)
            file.seek(-width, 1)
            return int.from_bytes(file.read(width), "little")

        skip(16)  # the magic, the version and the count of tensors
        for _ in range(integer(8)):
            skip(integer(8))
            kind, count = integer(4), 1
            if kind == array:
                kind, count = integer(4), integer(8)
            if kind == string:
                for _ in range(count):
                    skip(integer(8))
            else:
                skip(count * widths.get(kind, size))
