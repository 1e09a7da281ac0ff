"""Generation beside llama.cpp, OpenVINO, CTranslate2 and transformers: speed, accuracy and size.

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
from peer_llama_cpp import LlamaCpp
from peer_openvino import openvino_timer

WORKLOADS = {
    "prefill": Workload(1, 512, 0),
    "decode": Workload(1, 1, 64),
    "deep": Workload(1, 4096, 64),
    "batch": Workload(16, 128, 64),
}
# Budwood's weights: llama.cpp's formats, of which the faster counts, and the workloads to run.
MATCHES = {
    "auto": (("F16", "BF16"), ("prefill", "decode")),
    "int8": (("Q8_0",), ("prefill", "decode", "deep", "batch")),
    "int4": (("Q4_0",), ("prefill", "decode")),
}
CHUNK_TOKENS = 512

Scorer = Callable[[list[int]], NDArray[np.float32]]
Timers = Mapping[str, Callable[[], float]]


def race(label: str, ours: Timers, peers: Timers, runs: int) -> None:
    """Print each side's rate, and the ratio of each of ours to the fastest peer's."""
    sides = {**ours, **peers}
    rounds = [{name: run() for name, run in sides.items()} for _ in range(runs)]
    rates = {name: median(each[name] for each in rounds) for name in sides}
    fastest = max(rates[name] for name in peers)
    own = ", ".join(f"{name} {rates[name]:.1f} ({rates[name] / fastest:.2f}x)" for name in ours)
    theirs = ", ".join(f"{name} {rates[name]:.1f}" for name in peers)
    print(f"{label:14}{own} against {theirs}", flush=True)


def own_timers(llms: Mapping[str, bw.LLM], workload: Workload) -> Timers:
    for llm in llms.values():
        tokens_per_second(llm, Workload(1, 8, 1))  # records the step
    return {name: functools.partial(tokens_per_second, llm, workload) for name, llm in llms.items()}


def log_probabilities(score: Scorer, chunk: list[int]) -> NDArray[np.float32]:
    """Of the second half of a chunk, where every token has context."""
    logits = score(chunk)[CHUNK_TOKENS // 2 : -1]
    logits = logits - logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True, dtype=np.float64)).astype(np.float32)


@functools.cache
def divergence_from_f32(folder: Path, text: Path, count: int) -> Callable[[Scorer], float]:
    """A function that gives the mean KL(f32 || candidate) on the start of the text."""
    exact = bw.LLM(folder, kv="f32")  # 16-bit weights are widened exactly
    tokens = exact.tokenizer.encode(text.read_text(encoding="utf-8")[:100_000])
    chunks = [tokens[i * CHUNK_TOKENS : (i + 1) * CHUNK_TOKENS] for i in range(count)]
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


def beside_engines(args: argparse.Namespace, folder: Path, scratch: Path) -> None:
    source = scratch / "source.gguf"
    if not source.exists():
        bw.export(folder, source, type="bf16")
    divergence = divergence_from_f32(folder, args.text, args.chunks) if args.text else None
    for weights in args.weights:
        kinds, names = MATCHES[weights]
        load = functools.partial(load_for_timing, folder, list(WORKLOADS.values()), weights=weights)
        llms = {
            compute: load(compute=compute) for compute in (args.compute if weights != "auto" else ["precise"])
        }
        with ExitStack() as models:
            peers = {k: models.enter_context(closing(LlamaCpp(source, k, args.threads))) for k in kinds}
            peer = peers[kinds[0]]
            wanted = [name for name in names if name in args.workloads]
            has_openvino = weights != "auto" and {"prefill", "decode"} & set(wanted)
            openvino = openvino_timer(peer.path, peer.vocab_size, args.threads) if has_openvino else None
            for name in wanted:
                workload, is_deep = WORKLOADS[name], name == "deep"
                with ExitStack() as contexts:
                    timers = {
                        k: contexts.enter_context(each.timer(workload, "Q8_0" if is_deep else "F16"))
                        for k, each in peers.items()
                    }
                    if openvino and name in ("prefill", "decode"):
                        timers["OpenVINO"] = functools.partial(openvino, workload)
                    ours = {c: load(compute=c, kv="int8") for c in llms} if is_deep else llms
                    race(f"{weights} {name}", own_timers(ours, workload), timers, args.runs)
            size = weight_bytes(next(iter(llms.values())))
            print(f"{weights + ' MB':14}{size / 1e6:.2f} against {kinds[0]} {peer.bytes / 1e6:.2f}")
            if divergence:
                if "deep" in names:
                    llms["fast with int8 KV"] = load(compute="fast", kv="int8")
                own = ", ".join(f"{name} {divergence(llm.logits):.6f}" for name, llm in llms.items())
                print(
                    f"{weights + ' KL':14}{own} against {kinds[0]} {divergence(peer.logits):.6f}", flush=True
                )


def beside_frameworks(args: argparse.Namespace, folder: Path, scratch: Path) -> None:
    for weights, peer, timer in (
        ("auto", "transformers f32", transformers_timer(folder, args.threads)),
        ("int8", "CTranslate2 int8", ctranslate2_timer(folder, args.threads, scratch)),
    ):
        llm = load_for_timing(folder, list(WORKLOADS.values()), weights=weights)
        timer(Workload(1, 8, 2))
        for name in (name for name in args.workloads if name != "deep"):
            ours = own_timers({"precise": llm}, WORKLOADS[name])
            race(f"{weights} {name}", ours, {peer: functools.partial(timer, WORKLOADS[name])}, args.runs)


def main() -> None:
    peers = {"engines": beside_engines, "frameworks": beside_frameworks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama")
    parser.add_argument("--text", type=Path, help="WikiText-2's test set, or other text, for KL divergence")
    parser.add_argument("--chunks", type=int, default=8, help="of that text")
    parser.add_argument(
        "--keep", type=Path, help="a folder in which this model's GGUF files stay between runs"
    )
    parser.add_argument("--compute", nargs="+", choices=("precise", "fast"), default=["precise", "fast"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--weights", nargs="+", choices=MATCHES, default=list(MATCHES))
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=peers, default=list(peers))
    args = parser.parse_args()

    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)
    bw.set_num_threads(args.threads)
    print(f"{args.model}: {_core.isa()} kernels, {args.threads} threads, median of {args.runs}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.peers:
            peers[name](args, find_model(args.model), args.keep or Path(scratch))


if __name__ == "__main__":
    main()
