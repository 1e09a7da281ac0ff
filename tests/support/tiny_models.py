"""Tiny random model folders and PEFT adapter folders, built without PyTorch or Budwood.

Every parameter is random, norms and biases included, and the configs reach each architecture's unusual
layers: a short window, a layer without RoPE, a global layer among local ones.
"""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

START, END = "<|im_start|>", "<|im_end|>"
SPECIAL_TOKENS = ["<|endoftext|>", START, END]
START_ID, END_ID = 1, 2
MERGES = [("t", "h"), ("th", "e"), ("i", "n"), ("e", "r"), ("a", "n"), ("o", "n"), (" ", "the"), (" ", "a")]
VOCAB_SIZE = len(SPECIAL_TOKENS) + 256 + len(MERGES)  # 267: no multiple of any vector width
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_DECODER = {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000.0,
    "tie_word_embeddings": False,
}
CONFIGS = {
    "gpt2": {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 1024, "tie_word_embeddings": True},
    "llama": _DECODER,
    "mistral": _DECODER | {"sliding_window": 8},
    "qwen2": _DECODER | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": _DECODER | {"head_dim": 32},
    "smollm3": _DECODER | {"no_rope_layer_interval": 2, "tie_word_embeddings": True},
    "gemma3_text": _DECODER
    | {
        "head_dim": 16,
        "query_pre_attn_scalar": 24,
        "sliding_window": 8,
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 300.0,
        "tie_word_embeddings": True,
    },
}
ARCHITECTURES = list(CONFIGS)


def make_model(
    folder,
    architecture="llama",
    *,
    seed=0,
    dtype="float32",
    shards=1,
    tokenizer="bytes",
    chat_template=CHAT_TEMPLATE,
    generation=None,
    **config,
):
    """Write a model folder and return its path. Further keywords go into config.json.

    `dtype` is float32, float16 or bfloat16; `generation` is the content of generation_config.json.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokens = {"vocab_size": VOCAB_SIZE, "bos_token_id": START_ID, "eos_token_id": END_ID, "pad_token_id": 0}
    config = {"model_type": architecture, "torch_dtype": dtype} | tokens | CONFIGS[architecture] | config
    write_json(folder / "config.json", config)
    if generation is not None:
        write_json(folder / "generation_config.json", generation)
    write_weights(folder, random_weights(config, seed), dtype, shards)
    make_tokenizer(folder, tokenizer, chat_template)
    return folder


def make_tokenizer(folder, kind="bytes", chat_template=CHAT_TEMPLATE, **config):
    """Write a tokenizer of VOCAB_SIZE tokens.

    "bytes" is byte-level BPE. "sentencepiece" marks spaces, falls back on bytes and adds a start token.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = {"bytes": _byte_level, "sentencepiece": _sentencepiece}[kind]()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": START, "eos_token": END}
    template = {} if chat_template is None else {"chat_template": chat_template}
    write_json(folder / "tokenizer_config.json", named | template | config)
    return folder


def make_adapter(folder, model, *, rank=4, alpha=8, targets=None, seed=0, **options):
    """Write a PEFT LoRA folder for the model in the folder `model`, with non-zero A and B.

    `targets` are module names such as "q_proj", "embed_tokens" or "lm_head" (default: every linear layer of
    the blocks). `options` go into adapter_config.json: use_rslora, use_dora, rank_pattern, alpha_pattern.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = json.loads((Path(model) / "config.json").read_text())
    layers = layer_shapes(config)
    embeddings = {"embed_tokens", "wte", "wpe"}
    targets = targets or sorted({path.rpartition(".")[2] for path in layers} - embeddings - {"lm_head"})
    rng = np.random.default_rng(seed)
    tensors = {}
    for path, (outputs, inputs) in layers.items():
        if not any(f".{path}".endswith(f".{target}") for target in targets):
            continue
        pattern = options.get("rank_pattern", {})
        r = next((value for key, value in pattern.items() if f".{path}".endswith(f".{key}")), rank)
        is_embedding = path.rpartition(".")[2] in embeddings
        names = (
            ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A.weight", "lora_B.weight")
        )
        key = f"base_model.model.{path}"
        tensors[f"{key}.{names[0]}"] = rng.normal(0, 0.5 if is_embedding else inputs**-0.5, (r, inputs))
        tensors[f"{key}.{names[1]}"] = rng.normal(0, 0.1, (outputs, r))
        if options.get("use_dora"):
            tensors[f"{key}.lora_magnitude_vector"] = rng.uniform(0.7, 1.4, outputs)
    tensors = {name: values.astype(np.float32) for name, values in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(model),
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": list(targets),
        "fan_in_fan_out": config["model_type"] == "gpt2",
    }
    write_json(folder / "adapter_config.json", settings | options)
    return folder


def layer_shapes(config):
    """(outputs, inputs) of each linear layer and embedding, by path. An embedding's inputs are its rows."""
    vocabulary = config["vocab_size"]
    if config["model_type"] == "gpt2":
        width, count, prefix = config["n_embd"], config["n_layer"], "transformer.h"
        inner = config.get("n_inner") or 4 * width
        shapes = {"transformer.wte": (width, vocabulary), "transformer.wpe": (width, config["n_positions"])}
        block = {
            "attn.c_attn": (3 * width, width),
            "attn.c_proj": (width, width),
            "mlp.c_fc": (inner, width),
            "mlp.c_proj": (width, inner),
        }
    else:
        width, count, prefix = config["hidden_size"], config["num_hidden_layers"], "model.layers"
        inner, head = config["intermediate_size"], _head_dim(config)
        queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
        shapes = {"model.embed_tokens": (width, vocabulary)}
        block = {
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }
    shapes |= {f"{prefix}.{i}.{name}": shape for i in range(count) for name, shape in block.items()}
    return shapes | {"lm_head": (vocabulary, width)}


def random_weights(config, seed=0):
    """A checkpoint's tensors as f32 arrays, scaled so that activations and logits stay near one."""
    rng = np.random.default_rng(seed)
    kind = config["model_type"]
    weights = {}
    for path, (outputs, inputs) in layer_shapes(config).items():
        name = path.rpartition(".")[2]
        if name in ("embed_tokens", "wte", "wpe"):
            weights[f"{path}.weight"] = rng.normal(0, outputs**-0.5, (inputs, outputs))
        elif name != "lm_head" or not config["tie_word_embeddings"]:
            shape = (inputs, outputs) if name.startswith("c_") else (outputs, inputs)
            weights[f"{path}.weight"] = rng.normal(0, inputs**-0.5, shape)
        if (
            name.startswith("c_")
            or (kind == "qwen2" and name in ("q_proj", "k_proj", "v_proj"))
            or (".self_attn." in path and config.get("attention_bias"))
            or (".mlp." in path and config.get("mlp_bias"))
        ):
            weights[f"{path}.bias"] = rng.normal(0, 0.1, outputs)
    for path, size in _norm_sizes(config).items():
        weights[f"{path}.weight"] = rng.normal(0 if kind == "gemma3_text" else 1, 0.2, size)
        if kind == "gpt2":
            weights[f"{path}.bias"] = rng.normal(0, 0.1, size)
    return {name: values.astype(np.float32) for name, values in weights.items()}


def write_weights(folder, weights, dtype="float32", shards=1):
    """Save arrays as model.safetensors, or as shards with their index."""
    if dtype == "bfloat16":
        from ml_dtypes import bfloat16 as dtype
    weights = {name: np.ascontiguousarray(values.astype(dtype)) for name, values in weights.items()}
    if shards == 1:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return
    files = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(weights)}
    for file in set(files.values()):
        part = {name: values for name, values in weights.items() if files[name] == file}
        save_file(part, folder / file, {"format": "pt"})
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2), encoding="utf-8")


def _head_dim(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _norm_sizes(config):
    kind = config["model_type"]
    if kind == "gpt2":
        paths = [f"transformer.h.{i}.ln_{n}" for i in range(config["n_layer"]) for n in (1, 2)]
        return dict.fromkeys([*paths, "transformer.ln_f"], config["n_embd"])
    width = config["hidden_size"]
    block = {"input_layernorm": width, "post_attention_layernorm": width}
    if kind in ("qwen3", "gemma3_text"):
        block |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], _head_dim(config))
    if kind == "gemma3_text":
        block |= dict.fromkeys(["pre_feedforward_layernorm", "post_feedforward_layernorm"], width)
    layers = range(config["num_hidden_layers"])
    return {f"model.layers.{i}.{name}": n for i in layers for name, n in block.items()} | {
        "model.norm": width
    }


def _numbered(tokens):
    return {token: index for index, token in enumerate([*SPECIAL_TOKENS, *tokens])}


def _byte_level():
    merges = [(left.replace(" ", "Ġ"), right) for left, right in MERGES]
    vocabulary = _numbered([*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)])
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece():
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    vocabulary = _numbered([*(f"<0x{byte:02X}>" for byte in range(256)), *"▁thea", *map("".join, merges)])
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(f"{START} $A", None, [(START, START_ID)])
    return tokenizer
