"""A tiny config of every decoder family, and folders with random weights that need no PyTorch.

The sizes are no multiples of a vector's width, and the windows are shorter than the tests' sequences and no
multiples of a page.
"""

import numpy as np
from safetensors.numpy import save_file

from budwood.models.architectures import build
from budwood.models.config import Config
from budwood.models.loading.weights import find_slots
from support.tiny_models import CONFIGS, VOCAB_SIZE, make_tokenizer, write_json, write_weights

TOKENS = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LONG_FROM = 101  # the length from which phi3 takes its long factors

_SIZES = {name: value for name, value in CONFIGS["llama"].items() if not name.startswith(("rope", "rms"))}
_LLAMA = CONFIGS["llama"]
_FULL, _SLIDING = "full_attention", "sliding_attention"
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
_QWEN35 = _LLAMA | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", _FULL, "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 19,
    "linear_value_head_dim": 36,
}
_LFM = _SIZES | {"num_hidden_layers": 3, "layer_types": ["conv", _FULL, "conv"], "norm_eps": 1e-3}
_YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 32.0, "original_max_position_embeddings": 32}

TEXT_MODELS = CONFIGS | {
    "phi3": _LLAMA
    | {
        "partial_rotary_factor": 0.5,
        "sliding_window": 45,
        "original_max_position_embeddings": LONG_FROM - 1,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.1, 4.0, 9.0]},
    },
    "granite": _LLAMA
    | {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.4,
        "logits_scaling": 1.7,
    },
    "ministral3": _SIZES | {"head_dim": 16, "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}},
    "olmo3": _SIZES
    | {
        "sliding_window": 20,
        "layer_types": [_SLIDING, _FULL],
        "rope_parameters": {_FULL: _YARN, _SLIDING: {"rope_type": "default", "rope_theta": 300.0}},
    },
    "qwen3_moe": _LLAMA | _EXPERTS | {"num_hidden_layers": 3, "head_dim": 16, "mlp_only_layers": [1]},
    "qwen3_5_text": _QWEN35,
    "qwen3_5_moe_text": _QWEN35 | _EXPERTS | {"shared_expert_intermediate_size": 24},
    "lfm2": _LFM | {"conv_bias": True, "block_multiple_of": 20, "tie_word_embeddings": True},
    "lfm2_moe": _LFM | _EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "lfm3": _LFM
    | {
        "num_hidden_layers": 4,
        "layer_types": ["conv", _FULL, "conv", _SLIDING],
        "head_dim": 16,
        "sliding_window": 37,
    },
    "gemma4_text": _SIZES
    | {
        "num_hidden_layers": 5,
        "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "head_dim": 16,
        "global_head_dim": 40,
        "sliding_window": 21,
        "hidden_size_per_layer_input": 12,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "final_logit_softcapping": 3.0,
        "tie_word_embeddings": True,
    },
}
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "ministral3",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
FAMILIES = [*TEXT_MODELS, *WRAPPERS]


def family_config(family, **fields):
    text_type = WRAPPERS.get(family, family)
    text = {"model_type": text_type} | TOKENS | TEXT_MODELS[text_type] | fields
    wrapper = {"model_type": family, "text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]}
    return wrapper if family in WRAPPERS else text


def random_parameter(rng, name, shape, family):
    """Values that keep activations near one, and let a recurrent state last for many tokens."""
    if name.endswith("A_log"):
        return rng.normal(-3, 1, shape)
    if len(shape) > 1:
        return rng.normal(0, shape[-1] ** -0.5, shape)
    if family.startswith("gemma4") and "q_norm" in name:  # it stands in for the scale of the scores
        return rng.normal(0.3, 0.06, shape)
    is_offset = family.startswith(("gemma3", "qwen3_5")) and "linear_attn" not in name
    is_gain = name.endswith(("weight", "layer_scalar")) and not is_offset
    return rng.normal(float(is_gain), 0.2, shape)


def make_family(folder, family, seed=0, dtype="float32", **fields):
    """Write a model folder. It has the tensors that Budwood asks for; transformers' are tested apart."""
    folder.mkdir(parents=True, exist_ok=True)
    config, rng = family_config(family, **fields), np.random.default_rng(seed)
    write_json(folder / "config.json", config)
    model = build(Config(config, family), folder)
    weights = {
        name: random_parameter(rng, name, slot.stored_shape, family)
        for name, slot in find_slots(model).items()
        if name != "lm_head.weight" or not model.ties_embeddings
    }
    write_weights(folder, weights, dtype)
    return make_tokenizer(folder)


def make_family_adapter(folder, model, seed=0):
    """Write a PEFT folder that changes every linear layer and embedding of a loaded model."""
    folder.mkdir(parents=True)
    rng, tensors = np.random.default_rng(seed), {}
    for path, layer in model.adaptable().items():
        is_table = not hasattr(layer, "in_features")
        outputs, inputs = layer.weight.shape[:: -1 if is_table else 1]
        down, up = (
            ("lora_embedding_A", "lora_embedding_B") if is_table else ("lora_A.weight", "lora_B.weight")
        )
        tensors[f"base_model.model.{path}.{down}"] = rng.normal(0, inputs**-0.5, (3, inputs)).astype("f")
        tensors[f"base_model.model.{path}.{up}"] = rng.normal(0, 0.05, (outputs, 3)).astype("f")
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 3, "lora_alpha": 6, "target_modules": list(model.adaptable())}
    write_json(folder / "adapter_config.json", settings)
    return folder
