"""The tiny models' forward pass in plain float64 NumPy, and short ways to run Budwood's."""

import json

import numpy as np
from safetensors.numpy import load_file

from budwood import nn
from budwood.lora import Adapter, Module
from budwood.tensors import no_grad
from support.tiny_models import VOCAB_SIZE, layer_shapes


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCAB_SIZE, count).tolist()


def new_cache(model, dtype="f32"):
    return nn.KVCache(model.kv_spec, max_bytes=1 << 26, dtype=dtype)


def cached_logits(model, tokens, chunks=None, adapter=None, cache=None):
    """Every token's logits, fed through a KV cache in chunks of the given sizes."""
    cache = cache or new_cache(model)
    sequence, parts = cache.sequence(), []
    with no_grad():
        for size in chunks or [len(tokens)]:
            chunk = tokens[sequence.length : sequence.length + size]
            batch = nn.Batch([chunk], sequences=[sequence], adapters=[adapter])
            parts.append(model.forward_step(batch, cache).numpy())
            batch.commit()
    return np.concatenate(parts)


def random_changes(folder, rank=3, dora=False, seed=0):
    """A low-rank change for every linear layer and embedding of the model in `folder`."""
    rng = np.random.default_rng(seed)
    return Adapter.of(
        Module.from_factors(
            path,
            rng.normal(0, 0.15, (rank, inputs)).astype(np.float32),
            rng.normal(0, 0.1, (outputs, rank)).astype(np.float32),
            1.5,
            magnitude=rng.uniform(0.7, 1.4, outputs).astype(np.float32) if dora else None,
        )
        for path, (outputs, inputs) in layer_shapes(json.loads((folder / "config.json").read_text())).items()
    )


def plain_logits(folder, tokens, changes=None):
    """The logits of a folder from `make_model`, with `changes` merged into its weights."""
    config = json.loads((folder / "config.json").read_text())
    weights = {name: x.astype(np.float64) for name, x in load_file(folder / "model.safetensors").items()}
    is_gpt2 = config["model_type"] == "gpt2"
    weights.setdefault(
        "lm_head.weight", weights["transformer.wte.weight" if is_gpt2 else "model.embed_tokens.weight"]
    )
    for path in layer_shapes(config):  # from here on, every matrix is [outputs, inputs]
        matrix = weights[f"{path}.weight"]
        if path.endswith(("embed_tokens", "wte", "wpe", "c_attn", "c_proj", "c_fc")):
            matrix = matrix.T
        if change := changes and changes.modules.get(path):
            down, up = change.factors()
            matrix = matrix + change.scale * up.astype(np.float64) @ down
            if change.is_dora:
                matrix = matrix * (change.magnitude() / np.linalg.norm(matrix, axis=1))[:, None]
        weights[f"{path}.weight"] = matrix

    def linear(path, x):
        return x @ weights[f"{path}.weight"].T + weights.get(f"{path}.bias", 0)

    return linear("lm_head", (_gpt2 if is_gpt2 else _decoder)(config, weights, linear, tokens))


def _gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def _attend(q, k, v, scale, window):
    """q, k and v are [tokens, heads, head_dim]."""
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    distance = np.arange(len(q))[:, None] - np.arange(len(q))
    scores = np.where((distance >= 0) & (distance < window), np.einsum("qhd,khd->hqk", q, k) * scale, -np.inf)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v).reshape(len(q), -1)


def _rotate(x, theta):
    half = x.shape[-1] // 2
    angles = np.arange(len(x))[:, None, None] * theta ** (-np.arange(half) / half)
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)


def _gpt2(config, weights, linear, tokens):
    def norm(path, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{path}.weight"] + weights[f"{path}.bias"]

    x = weights["transformer.wte.weight"].T[tokens] + weights["transformer.wpe.weight"].T[: len(tokens)]
    for layer in range(config["n_layer"]):
        at = f"transformer.h.{layer}"
        qkv = linear(f"{at}.attn.c_attn", norm(f"{at}.ln_1", x)).reshape(len(x), 3, config["n_head"], -1)
        x = x + linear(f"{at}.attn.c_proj", _attend(*qkv.swapaxes(0, 1), qkv.shape[-1] ** -0.5, np.inf))
        x = x + linear(f"{at}.mlp.c_proj", _gelu(linear(f"{at}.mlp.c_fc", norm(f"{at}.ln_2", x))))
    return norm("transformer.ln_f", x)


def _decoder(config, weights, linear, tokens):
    kind = config["model_type"]
    gemma = kind == "gemma3_text"
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    scale = config.get("query_pre_attn_scalar", head_dim) ** -0.5

    def norm(path, x):
        mean_square = (x * x).mean(-1, keepdims=True)
        return x / np.sqrt(mean_square + config["rms_norm_eps"]) * (weights[f"{path}.weight"] + gemma)

    x = weights["model.embed_tokens.weight"].T[tokens] * (config["hidden_size"] ** 0.5 if gemma else 1)
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}"
        slides = kind == "mistral" or (kind == "qwen2" and layer > 0) or (gemma and layer % 2 == 0)
        h = norm(f"{at}.input_layernorm", x)
        q, k, v = (linear(f"{at}.self_attn.{name}_proj", h).reshape(len(x), -1, head_dim) for name in "qkv")
        if kind in ("qwen3", "gemma3_text"):
            q, k = norm(f"{at}.self_attn.q_norm", q), norm(f"{at}.self_attn.k_norm", k)
        if kind != "smollm3" or layer % 2 == 0:
            theta = config["rope_local_base_freq" if gemma and slides else "rope_theta"]
            q, k = _rotate(q, theta), _rotate(k, theta)
        window = config["sliding_window"] if slides else np.inf
        h = linear(f"{at}.self_attn.o_proj", _attend(q, k, v, scale, window))
        x = x + (norm(f"{at}.post_attention_layernorm", h) if gemma else h)
        h = norm(f"{at}.pre_feedforward_layernorm" if gemma else f"{at}.post_attention_layernorm", x)
        gate, up = linear(f"{at}.mlp.gate_proj", h), linear(f"{at}.mlp.up_proj", h)
        h = linear(f"{at}.mlp.down_proj", (_gelu(gate) if gemma else gate / (1 + np.exp(-gate))) * up)
        x = x + (norm(f"{at}.post_feedforward_layernorm", h) if gemma else h)
    return norm("model.norm", x)
