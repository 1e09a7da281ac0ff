"""Generation beside llama.cpp, CTranslate2 and transformers: speed, accuracy and size.

Budwood is timed through `LLM.generate`. The sides alternate, and each figure is a median.
"""

import argparse
import functools
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

import numpy as np
from numpy.typing import NDArray

import budwood as bw
from budwood import _core
from budwood.generation.timing import Workload, load_for_timing, tokens_per_second
from budwood.io.hub import find_model
from peer_frameworks import ctranslate2_timer, transformers_timer
from peer_llama_cpp import LlamaCpp, write_gguf

WORKLOADS = {
    "prefill": Workload(1, 512, 0),
    "decode": Workload(1, 1, 128),
    "deep": Workload(1, 4096, 64),
    "batch": Workload(16, 128, 64),
}
# Budwood's weights: llama.cpp's formats, of which the faster counts, and the workloads to run.
MATCHES = {
    "auto": (("F16", "BF16"), ("prefill", "decode")),
    "int8": (("Q8_0",), ("prefill", "decode", "deep", "batch")),
    "int4": (("Q4_0",), ("prefill", "decode")),
}
CHUNKS, CHUNK_TOKENS = 8, 512

Scorer = Callable[[list[int]], NDArray[np.float32]]


def race(label: str, ours: Callable[[], float], peers: Mapping[str, Callable[[], float]], runs: int) -> None:
    ours()
    rates = [
        median(side)
        for side in zip(*([run() for run in (ours, *peers.values())] for _ in range(runs)), strict=True)
    ]
    theirs = ", ".join(f"{name} {rate:.0f}" for name, rate in zip(peers, rates[1:], strict=True))
    print(
        f"{label:14}{rates[0] / max(rates[1:]):5.2f}x  {rates[0]:5.0f} tokens/s against {theirs}", flush=True
    )


def log_probabilities(score: Scorer, chunk: list[int]) -> NDArray[np.float32]:
    """Of the second half of a chunk, where every token has context."""
    logits = score(chunk)[CHUNK_TOKENS // 2 : -1]
    logits = logits - logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True, dtype=np.float64)).astype(np.float32)


def divergence_from_f32(folder: Path, text: Path) -> Callable[[Scorer], float]:
    """A function that gives the mean KL(f32 || candidate) on the start of the text."""
    exact = bw.LLM(folder, weights="f32", kv="f32")
    tokens = exact.tokenizer.encode(text.read_text(encoding="utf-8")[:100_000])
    chunks = [tokens[i * CHUNK_TOKENS : (i + 1) * CHUNK_TOKENS] for i in range(CHUNKS)]
    truths = [log_probabilities(exact.logits, chunk) for chunk in chunks]
    losses = [-t[np.arange(len(t)), c[CHUNK_TOKENS // 2 + 1 :]] for t, c in zip(truths, chunks, strict=True)]
    print(f"f32 perplexity {np.exp(np.mean(losses)):.2f}")

    def divergence(score: Scorer) -> float:
        terms = (np.exp(t) * (t - log_probabilities(score, c)) for t, c in zip(truths, chunks, strict=True))
        return float(np.mean([term.sum(-1, dtype=np.float64) for term in terms]))

    return divergence


def weight_bytes(llm: bw.LLM) -> int:
    packed = {id(layer.weight): layer.weight.nbytes for layer in llm.model.adaptable().values()}
    return sum(packed.values()) + sum(4 * p.numel() for p in llm.model.parameters())


def beside_llama_cpp(args: argparse.Namespace, folder: Path, scratch: Path) -> None:
    write_gguf(folder, scratch / "f32.gguf")
    divergence = divergence_from_f32(folder, args.text) if args.text else None
    for weights in args.weights:
        kinds, names = MATCHES[weights]
        llm = load_for_timing(folder, list(WORKLOADS.values()), weights=weights)
        with ExitStack() as models:
            peers = {
                k: models.enter_context(closing(LlamaCpp(scratch / "f32.gguf", k, args.threads)))
                for k in kinds
            }
            for name in (name for name in names if name in args.workloads):
                with ExitStack() as contexts:
                    timers = {
                        k: contexts.enter_context(peer.timer(WORKLOADS[name])) for k, peer in peers.items()
                    }
                    ours = functools.partial(tokens_per_second, llm, WORKLOADS[name])
                    race(f"{weights} {name}", ours, timers, args.runs)
            peer = peers[kinds[0]]
            print(
                f"{weights + ' MB':14}{weight_bytes(llm) / 1e6:.2f} against {kinds[0]} {peer.bytes / 1e6:.2f}"
            )
            if divergence:
                ours_kl, their_kl = divergence(llm.logits), divergence(peer.logits)
                print(f"{weights + ' KL':14}{ours_kl:.6f} against {kinds[0]} {their_kl:.6f}", flush=True)


def beside_frameworks(args: argparse.Namespace, folder: Path, scratch: Path) -> None:
    for weights, peer, timer in (
        ("auto", "transformers f32", transformers_timer(folder, args.threads)),
        ("int8", "CTranslate2 int8", ctranslate2_timer(folder, args.threads, scratch)),
    ):
        llm = load_for_timing(folder, list(WORKLOADS.values()), weights=weights)
        timer(Workload(1, 8, 2))
        for name in (name for name in args.workloads if name != "deep"):
            ours = functools.partial(tokens_per_second, llm, WORKLOADS[name])
            race(f"{weights} {name}", ours, {peer: functools.partial(timer, WORKLOADS[name])}, args.runs)


def main() -> None:
    peers = {"llama.cpp": beside_llama_cpp, "frameworks": beside_frameworks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama")
    parser.add_argument("--text", type=Path, help="WikiText-2's test set, or other text, for KL divergence")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--weights", nargs="+", choices=MATCHES, default=list(MATCHES))
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=peers, default=list(peers))
    args = parser.parse_args()

    bw.set_num_threads(args.threads)
    print(f"{args.model}: {_core.isa()} kernels, {args.threads} threads, median of {args.runs}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.peers:
            peers[name](args, find_model(args.model), Path(scratch))


if __name__ == "__main__":
    main()
