"""all-MiniLM-L6-v2 beside PyTorch and ONNX Runtime: embedding, training, and agreement of the outputs.

DATA is a folder with Banking77's train.csv and test.csv. Every runtime tokenises and pools inside its time.
The peers sort by length so that little is padded, and get the better of two batch sizes.
"""

import argparse
import csv
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from finetune import run, show

NAME = "sentence-transformers/all-MiniLM-L6-v2"
EMBEDDERS = (NAME, "intfloat/e5-small-v2", "sentence-transformers/all-mpnet-base-v2")
BODIES = ("google-bert/bert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base")
CLASSIFIERS = (
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
)
BATCH, RATE = 32, 1e-4

Runtime = Callable[[list[str]], Any]


def read(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def onnx_runtime(file: str, threads: int, size: int) -> Runtime:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", file), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)

    def embed(texts: list[str]) -> Any:
        encodings = tokenizer.encode_batch_fast(texts)
        order = np.argsort([len(each) for each in encodings])
        vectors = np.empty((len(texts), 384), np.float32)
        for rows in np.split(order, range(size, len(texts), size)):
            ids = np.zeros((len(rows), len(encodings[rows[-1]])), np.int64)
            for padded, row in zip(ids, rows, strict=True):
                padded[: len(encodings[row])] = encodings[row].ids
            mask = np.minimum(ids, 1)
            hidden = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[
                0
            ]
            vectors[rows] = (mask[:, None].astype(np.float32) @ hidden)[:, 0]
        return vectors

    return embed


def embedding(data: Path, threads: int, rounds: int) -> None:
    import torch
    from sentence_transformers import SentenceTransformer

    import budwood as bw

    torch.set_num_threads(threads)
    peer = SentenceTransformer(NAME, device="cpu")
    queries = [row["text"] for row in read(data / "test.csv")]
    passages = [" ".join(queries[start : start + 40]) for start in range(0, len(queries), 32)]
    for title, texts, sizes in (("queries", queries, (32, 128)), ("256-token passages", passages, (2, 8))):
        runtimes: dict[str, Runtime] = {
            "Budwood f32": bw.Encoder(NAME, threads=threads).embed,
            "Budwood int8": bw.Encoder(NAME, "int8", threads=threads).embed,
            "Budwood int8, fast": bw.Encoder(NAME, "int8", "fast", threads).embed,
        }
        for size in sizes:
            runtimes[f"ONNX Runtime int8, {size}"] = onnx_runtime("onnx/model_quantized.onnx", threads, size)
        slow: dict[str, Runtime] = {
            "ONNX Runtime f32": onnx_runtime("onnx/model.onnx", threads, sizes[0]),
            "PyTorch f32": lambda some, size=sizes[0]: peer.encode(some, batch_size=size),  # type: ignore[misc]
        }
        seconds: dict[str, list[float]] = {}
        vectors = {}
        for name, embed in [*slow.items(), *[*runtimes.items()] * rounds]:
            embed(texts[:8])
            started = time.perf_counter()
            vectors[name] = embed(texts)
            seconds.setdefault(name, []).append(time.perf_counter() - started)
        speeds = {name: len(texts) / float(np.median(each)) for name, each in seconds.items()}
        best = max(speed for name, speed in speeds.items() if not name.startswith("Budwood"))
        print(
            f"{len(texts):,} {title}: texts a second, against the fastest peer, and mean cosine with PyTorch"
        )
        for name, speed in speeds.items():
            cosine = (
                (vectors[name] * vectors["PyTorch f32"]).sum(1) / np.linalg.norm(vectors[name], axis=1)
            ).mean()
            show(name, f"{speed:,.1f}", f"{speed / best:.2f}x  {cosine:.5f}")


def train_peer(data: Path, threads: int, steps: int) -> None:
    """The same recipe, on the same batches: the same head, no dropout, and fused AdamW."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    torch.set_num_threads(threads)
    rows, tokenizer = read(data), AutoTokenizer.from_pretrained(NAME)
    labels = sorted({row["category"] for row in rows})
    model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=len(labels)).eval()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)
    for start in range(0, steps * BATCH, BATCH):
        batch = rows[start : start + BATCH]
        inputs = tokenizer([row["text"] for row in batch], padding=True, return_tensors="pt")
        started = time.perf_counter()
        model(**inputs, labels=torch.tensor([labels.index(row["category"]) for row in batch])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(json.dumps({"seconds": time.perf_counter() - started}))


def training(data: Path, threads: int, steps: int) -> None:
    rows = read(data / "train.csv")
    with tempfile.TemporaryDirectory() as name:
        shuffled, out = Path(name, "rows.csv"), Path(name, "out")
        with shuffled.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows[index] for index in np.random.default_rng(0).permutation(len(rows)))
        shared = ("--threads", threads, "--steps", steps)
        recipe = (
            "--objective",
            "classify",
            "--full",
            "--no-shuffle",
            "--no-plot",
            "--batch-size",
            BATCH,
            "--lr",
            RATE,
        )
        _, own_gb, _ = run(
            sys.executable,
            "-m",
            "budwood",
            "finetune",
            "--model",
            NAME,
            "--data",
            shuffled,
            "--out",
            out,
            *recipe,
            *shared,
        )
        own = (out / "metrics.jsonl").read_text()
        peer, peer_gb, _ = run(sys.executable, __file__, "peer", shuffled, *shared)
    own_step, peer_step = (
        np.mean([json.loads(line)["seconds"] for line in log.splitlines()[1:]]) for log in (own, peer)
    )
    print(f"Full tuning as a classifier, {steps} steps of {BATCH} rows: seconds a step, and peak memory")
    show("Budwood", f"{own_step:.3f}", f"{own_gb:.2f} GB")
    show("PyTorch", f"{peer_step:.3f}", f"{peer_gb:.2f} GB")
    show("Ratio", f"{peer_step / own_step:.2f}x", f"{own_gb / peer_gb:.2f}")


def agreement(data: Path) -> None:
    import torch
    from sentence_transformers import SentenceTransformer
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    import budwood as bw

    queries = [row["text"] for row in read(data / "test.csv")[::40]]
    texts = [*queries[:8], "", "  Naïve café — 接ぎ木 🌳\n", "<pad> [PAD] x", " ".join(queries)]
    print("The largest difference from sentence-transformers and transformers, in f32")
    for name in (*EMBEDDERS, *BODIES):
        expected = SentenceTransformer(name, device="cpu").encode(texts, batch_size=1)
        show(name, f"{abs(bw.Encoder(name).embed(texts) - expected).max():.1e}")
    for name in CLASSIFIERS:
        model, tokenizer = (
            AutoModelForSequenceClassification.from_pretrained(name),
            AutoTokenizer.from_pretrained(name),
        )
        inputs = [*zip(texts[:8]), *((queries[-1], text) for text in texts if text)]
        with torch.no_grad():
            logits = [
                model(**tokenizer(*each, truncation=True, return_tensors="pt")).logits[0] for each in inputs
            ]
        own = bw.Encoder(name).logits([each if len(each) == 2 else each[0] for each in inputs])
        show(name, f"{abs(own - torch.stack(logits).numpy()).max():.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["embedding", "training", "agreement", "peer"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=30)
    given = parser.parse_args()
    if given.part == "embedding":
        embedding(given.data, given.threads, given.rounds)
    elif given.part == "agreement":
        agreement(given.data)
    else:
        (training if given.part == "training" else train_peer)(given.data, given.threads, given.steps)


if __name__ == "__main__":
    main()
