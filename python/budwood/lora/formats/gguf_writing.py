"""Writing an adapter for llama.cpp."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from budwood.errors import InvalidArgumentError, UnsupportedError, import_extra
from budwood.io.atomic import copy_file
from budwood.io.dtypes import encode
from budwood.io.paths import StrPath
from budwood.lora.adapter import Module, some
from budwood.lora.formats.gguf_reading import (
    ARCHITECTURES,
    ROTATED,
    base_config,
    head_counts,
    interleaved_rows,
    translate,
)
from budwood.lora.progress import Progress, tracked

_TIED_BY_DEFAULT = ("gemma", "gemma2", "gemma3", "gpt2", "smollm3")


def write_gguf(
    path: Path, modules: Sequence[Module], base: StrPath | None, dtype: str, progress: Progress | None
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
