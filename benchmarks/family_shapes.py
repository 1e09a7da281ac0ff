"""Models of published shapes with random weights: a bf16 checkpoint, and a Q8_0 file for llama.cpp.

Speed does not depend on the values, so the two files share only their shapes.
"""

import json
import math
import re
import shutil
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from budwood.io.safetensors.writer import stream_tensors
from budwood.models.architectures import build
from budwood.models.config import Config
from budwood.models.loading.weights import HEAD, find_slots


def _lfm_layers(count: int, attending: tuple[int, ...]) -> dict[str, Any]:
    types = ["full_attention" if layer in attending else "conv" for layer in range(count)]
    return {"num_hidden_layers": count, "layer_types": types, "num_key_value_heads": 8}


CONFIGS: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "LFM2-350M": {
        "model_type": "lfm2",
        "hidden_size": 1024,
        "block_ff_dim": 6656,
        "num_attention_heads": 16,
        **_lfm_layers(16, (2, 5, 8, 10, 12, 14)),
    },
    "LFM2-8B-A1B": {
        "model_type": "lfm2_moe",
        "hidden_size": 2048,
        "num_attention_heads": 32,
        **_lfm_layers(24, (2, 6, 10, 14, 18, 21)),
    },
    "LFM2-8B-A1B-first-8-layers": {
        "model_type": "lfm2_moe",
        "hidden_size": 2048,
        "num_attention_heads": 32,
        **_lfm_layers(8, (2, 6)),
    },
    "Gemma-3-270M": {
        "model_type": "gemma3_text",
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 18,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "sliding_window": 512,
        "vocab_size": 262_144,
    },
}
GGUF_ARCHITECTURES = {"qwen3_5_text": "qwen35", "lfm2": "lfm2", "lfm2_moe": "lfm2moe"}

_POOL = 1 << 25  # random numbers, from which every tensor takes a run
_GGUF_NAMES = {"dt_bias": "dt_proj.bias", "expert_bias": "expert_bias.bias"}


def write_checkpoint(name: str, folder: Path, tokenizer: Path) -> None:
    """With the files of another model's tokenizer."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    for file in tokenizer.glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)
    rng, shapes = np.random.default_rng(0), _shapes(name)
    pool = (rng.normal(0, 0.02, _POOL).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    with stream_tensors(folder / "model.safetensors", {k: ("BF16", v) for k, v in shapes.items()}) as writer:
        for key, shape in shapes.items():
            if len(shape) == 2:
                writer.write(key, _run_of(pool, math.prod(shape), rng).reshape(shape))
            else:
                writer.write(key, _small(key, shape, rng))


def write_gguf(name: str, path: Path) -> None:
    """With no tokenizer: the benchmark feeds token ids."""
    config, shapes, rng = _config(name), _shapes(name), np.random.default_rng(0)
    architecture = GGUF_ARCHITECTURES[config["model_type"]]
    writer = gguf.GGUFWriter(path, architecture)
    _add_settings(writer, config, shapes)
    kind = next(kind for kind, known in gguf.MODEL_ARCH_NAMES.items() if known == architecture)
    names, tensors = gguf.TensorNameMap(kind, config["num_hidden_layers"]), {}
    for key, shape in shapes.items():
        if ".experts." in key:
            key, shape = re.sub(r"experts\.\d+", "experts", key), (config["num_experts"], *shape)
            key = key.replace("feed_forward", "block_sparse_moe")
        stem, _, last = key.rpartition(".")
        renamed = names.get_name(f"{stem}.{_GGUF_NAMES.get(last, last)}", (".weight", ".bias"))
        tensors[renamed] = key, (shape[0], shape[2]) if "conv" in key and len(shape) == 3 else shape

    q8, pool = gguf.GGMLQuantizationType.Q8_0, rng.normal(0, 0.02, (_POOL // 32, 32)).astype(np.float32)
    blocks = gguf.quantize(pool, q8)
    is_q8 = {
        renamed: len(shape) > 1 and not re.search(r"conv(1d)?\.weight|gate_inp", renamed)
        for renamed, (_, shape) in tensors.items()
    }
    for renamed, (_, shape) in tensors.items():
        size = math.prod(shape) // 32 * 34 if is_q8[renamed] else math.prod(shape) * 4
        writer.add_tensor_info(renamed, shape, np.dtype(np.float32), size, q8 if is_q8[renamed] else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for renamed, (key, shape) in tensors.items():
        values = _run_of(blocks, math.prod(shape) // 32, rng) if is_q8[renamed] else _small(key, shape, rng)
        writer.write_tensor_data(-np.exp(values) if key.endswith("A_log") else values)
    writer.close()


def _config(name: str) -> Config:
    return build(Config(CONFIGS[name], name), Path()).config


def _shapes(name: str) -> dict[str, tuple[int, ...]]:
    slots = find_slots(build(Config(CONFIGS[name], name), Path()))
    return {key: tuple(slot.stored_shape) for key, slot in slots.items() if key != HEAD}


def _run_of(pool: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    if count >= len(pool):
        return np.resize(pool, (count, *pool.shape[1:]))
    start = rng.integers(len(pool) - count)
    return pool[start : start + count]


def _small(key: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    mean = 1 if "norm" in key else 0
    return rng.normal(mean, 0.3 if "conv" in key else 0.02, shape).astype(np.float32)


def _add_settings(writer: gguf.GGUFWriter, config: Config, shapes: dict[str, tuple[int, ...]]) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(config["rope_theta"])
    if config["model_type"] == "qwen3_5_text":
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_key_length(256)
        writer.add_value_length(256)
        writer.add_rope_dimension_count(64)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_state_size(128)
        writer.add_ssm_group_count(16)
        writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
        writer.add_ssm_inner_size(128 * config["linear_num_value_heads"])
        writer.add_full_attention_interval(4)
        return
    writer.add_feed_forward_length(shapes["model.layers.0.feed_forward.w1.weight"][0])
    writer.add_head_count_kv(
        [0 if kind == "conv" else config["num_key_value_heads"] for kind in config["layer_types"]]
    )
    writer.add_shortconv_l_cache(config["conv_L_cache"])
    if config["model_type"] == "lfm2_moe":
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
        writer.add_leading_dense_block_count(2)
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
