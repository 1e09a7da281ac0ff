"""Tiny random BERT folders, built without PyTorch or Budwood, and a plain NumPy BERT to compare with."""

import json
import math
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from support.tiny_models import write_json

WIDTH, INNER, HEADS, LAYERS, POSITIONS = 24, 40, 2, 2, 64
PIECES = string.ascii_lowercase + string.digits
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *PIECES, *(f"##{x}" for x in PIECES), *":.,?"]
TEXTS = ["a graft", "", "Budwood is cut in July.", "x", "what is a rootstock?", "bark " * 9]


def make_bert(folder, *, labels=None, seed=0, **config):
    """A bare body, or with `labels` a classifier. Its tokenizer is a vocab.txt that spells every word."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    linear = {"pooler.dense": (WIDTH, WIDTH)}
    norms = ["embeddings.LayerNorm"]
    for layer in (f"encoder.layer.{index}" for index in range(LAYERS)):
        linear |= {f"{layer}.attention.self.{name}": (WIDTH, WIDTH) for name in ("query", "key", "value")}
        linear |= {f"{layer}.attention.output.dense": (WIDTH, WIDTH)}
        linear |= {f"{layer}.intermediate.dense": (INNER, WIDTH), f"{layer}.output.dense": (WIDTH, INNER)}
        norms += [f"{layer}.attention.output.LayerNorm", f"{layer}.output.LayerNorm"]
    rng = np.random.default_rng(seed)
    tables = {"word": len(VOCABULARY), "position": POSITIONS, "token_type": 2}
    weights = {
        f"embeddings.{name}_embeddings.weight": rng.normal(0, 1, (n, WIDTH)) for name, n in tables.items()
    }
    for path, shape in linear.items():
        weights[f"{path}.weight"] = rng.normal(0, shape[1] ** -0.5, shape)
        weights[f"{path}.bias"] = rng.normal(0, 0.1, shape[0])
    for path in norms:
        weights |= {f"{path}.weight": rng.uniform(0.7, 1.3, WIDTH), f"{path}.bias": rng.normal(0, 0.1, WIDTH)}
    fields = {"model_type": "bert", "architectures": ["BertModel"], "vocab_size": len(VOCABULARY)}
    fields |= {"hidden_size": WIDTH, "intermediate_size": INNER, "max_position_embeddings": POSITIONS}
    fields |= {"num_attention_heads": HEADS, "num_hidden_layers": LAYERS}
    if labels:
        weights = {f"bert.{name}": values for name, values in weights.items()}
        weights["classifier.weight"] = rng.normal(0, 1, (len(labels), WIDTH))
        weights["classifier.bias"] = rng.normal(0, 0.1, len(labels))
        fields |= {"architectures": ["BertForSequenceClassification"], "id2label": dict(enumerate(labels))}
    save_file(
        {k: v.astype(np.float32) for k, v in weights.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    write_json(folder / "config.json", fields | config)
    (folder / "vocab.txt").write_text("".join(f"{word}\n" for word in VOCABULARY))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"})
    return folder


def add_sentence_files(
    folder, modes=("mean",), *, dense=(), normalize=True, max_length=32, prompts=None, **pooling
):
    """Make a folder one of sentence-transformers. `dense` has each layer's width and activation."""
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    kinds = ["Transformer", "Pooling", *["Dense"] * len(dense), *["Normalize"] * normalize]
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(zip(kinds, paths, strict=True))
    ]
    for path in paths[1 : 2 + len(dense)]:
        (folder / path).mkdir()
    write_json(folder / "modules.json", modules)
    write_json(
        folder / "1_Pooling/config.json", {"embedding_dimension": width, "pooling_mode": modes} | pooling
    )
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": max_length})
    write_json(folder / "config_sentence_transformers.json", {"prompts": prompts or {}})
    rng, width = np.random.default_rng(1), width * len(modes)
    for path, (outputs, activation) in zip(paths[2:], dense, strict=False):
        fields = {
            "in_features": width,
            "out_features": outputs,
            "activation_function": f"torch.nn.{activation}",
        }
        write_json(folder / path / "config.json", fields)
        weights = {
            "linear.weight": rng.normal(0, width**-0.5, (outputs, width)),
            "linear.bias": rng.normal(0, 0.1, outputs),
        }
        save_file({k: v.astype(np.float32) for k, v in weights.items()}, folder / path / "model.safetensors")
        width = outputs
    return folder


def plain_bert(folder, ids, types=None):
    """One text's hidden states in f64, and its logits if the folder has a classifier."""
    w = {k.removeprefix("bert."): v.astype(float) for k, v in load_file(folder / "model.safetensors").items()}

    def linear(path, x):
        return x @ w[f"{path}.weight"].T + w[f"{path}.bias"]

    def norm(path, x):
        return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) * w[f"{path}.weight"] + w[
            f"{path}.bias"
        ]

    rows = {"word": ids, "position": range(len(ids)), "token_type": types or [0] * len(ids)}
    x = norm("embeddings.LayerNorm", sum(w[f"embeddings.{k}_embeddings.weight"][v] for k, v in rows.items()))
    for layer in (f"encoder.layer.{index}" for index in range(LAYERS)):
        q, k, v = (
            linear(f"{layer}.attention.self.{name}", x).reshape(len(ids), HEADS, -1)
            for name in ("query", "key", "value")
        )
        scores = np.exp(np.einsum("qhd,khd->hqk", q, k) / math.sqrt(WIDTH // HEADS))
        mixed = np.einsum("hqk,khd->qhd", scores / scores.sum(2, keepdims=True), v).reshape(x.shape)
        x = norm(f"{layer}.attention.output.LayerNorm", x + linear(f"{layer}.attention.output.dense", mixed))
        up = linear(f"{layer}.intermediate.dense", x)
        gelu = up * (1 + np.vectorize(math.erf)(up / math.sqrt(2))) / 2
        x = norm(f"{layer}.output.LayerNorm", x + linear(f"{layer}.output.dense", gelu))
    return x, linear("classifier", np.tanh(linear("pooler.dense", x[0]))) if "classifier.bias" in w else None


def spelled(word):
    """The ids of one lower-case word."""
    return [VOCABULARY.index("##" * bool(index) + letter) for index, letter in enumerate(word)]
