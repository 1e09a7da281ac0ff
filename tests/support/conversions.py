"""Models whose rows are whole blocks, and ways to run and to edit GGUF files."""

import ctypes
from functools import cache

import gguf
import numpy as np
import pytest

import budwood as bw
from budwood.models import load_model
from budwood.models.adapters import bind_adapter, load_for_model
from support.families import WRAPPERS, make_family
from support.tiny_models import CONFIGS, make_model

IDS = np.random.default_rng(0).integers(3, 260, 48).tolist()
AWKWARD = [
    "Hello, world! It's 2024; we'll pay $1,234,567.89.",
    "def f(x):\n\tif x >= 10:\r\n        return {'a': [1, 2]}  # WHY'S\n\n\n",
    "🌱🌳 👩‍👩‍👧 接ぎ木は植物の技術です。 привой naïve",
    "   three   spaces,     five and a tail    ",
    " ",
    "<|im_start|>user\nthe answer<|im_end|>\n<|im_start|> <|im_end|><|im_end",
]
_FULL, _SLIDING = "full_attention", "sliding_attention"
_DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 32.0, "original_max_position_embeddings": 32}
# What llama.cpp runs of each architecture.
SETTINGS = {
    "gpt2": {"n_embd": 64},
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "smollm3": {"no_rope_layer_interval": 4, "num_hidden_layers": 4},
    "gemma3_text": {"query_pre_attn_scalar": 16},
    "phi3": {"sliding_window": None, "partial_rotary_factor": 0.375, "original_max_position_embeddings": 512},
    "olmo3": {"rope_parameters": {_FULL: _YARN, _SLIDING: {"rope_type": "default", "rope_theta": 5000.0}}},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True, "moe_intermediate_size": 32},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET,
    "lfm2": {"conv_bias": False},
    "lfm2_moe": {"routed_scaling_factor": 1},
    "gemma4_text": {"layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL], "global_head_dim": 32},
}


def blocky_model(folder, architecture="llama", **settings):
    sizes = {} if architecture == "gpt2" else {"hidden_size": 64, "intermediate_size": 96}
    make = make_model if architecture in CONFIGS else make_family
    return make(
        folder, architecture, **sizes | SETTINGS.get(WRAPPERS.get(architecture, architecture), {}) | settings
    )


def logits(model, adapter=None, ids=IDS, **options):
    model, bound = load_model(model, **options), None
    if adapter:
        model, bound = bind_adapter(model, load_for_model(adapter, model.folder))
    with bw.no_grad():
        return model(bw.Batch([ids], adapters=[bound])).numpy()


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def llama_cpp(path, **options):
    settings = {"logits_all": True, "n_ctx": 256, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
    return pytest.importorskip("llama_cpp").Llama(str(path), **settings | options)


def llama_cpp_logits(path, ids=IDS):
    model = llama_cpp(path)
    model.eval(ids)
    return model.scores[: len(ids)].copy()


def llama_cpp_text(model, ids):
    """What it prints for these tokens. The binding's `detokenize` loses those of more than 32 bytes."""
    library, buffer, text = pytest.importorskip("llama_cpp"), ctypes.create_string_buffer(1024), b""
    vocabulary = library.llama_model_get_vocab(model.model)
    for token in ids:
        length = library.llama_token_to_piece(vocabulary, token, buffer, len(buffer), 0, False)
        text += buffer[:length]
    return text.decode()


@cache
def _quiet():
    return pytest.importorskip("llama_cpp").llama_log_callback(lambda level, text, user: None)


def llama_cpp_quantize(source, target, kind):
    library = pytest.importorskip("llama_cpp")
    library.llama_log_set(_quiet(), None)
    settings = library.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = getattr(library, f"LLAMA_FTYPE_MOSTLY_{kind}"), 1
    assert library.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)) == 0
    return target


def rewrite(source, target, fields=None, tensors=None, **options):
    """Copy a file through the gguf package, with other fields and f32 tensors. None removes one."""
    reader, fields, tensors = gguf.GGUFReader(source), fields or {}, tensors or {}
    name = fields.get("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(target, name, **options)
    for key, field in reader.fields.items():
        if key not in fields and not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in fields.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        if tensor.name not in tensors:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for name, values in tensors.items():
        if values is not None:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
