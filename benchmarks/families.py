"""Speed and memory of hybrids and mixtures of experts in int8, on random weights of published shapes.

    python benchmarks/families.py speed Qwen3.5-0.8B FOLDER
    python benchmarks/families.py memory Gemma-3-270M FOLDER
    python benchmarks/families.py vocabulary Gemma-3-270M FOLDER

FOLDER keeps the generated files for the next run; `files` only writes them. LFM2-8B-A1B takes 26 GB there.
"""

import argparse
import resource
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np

import budwood as bw
from budwood import _core, nn
from budwood.generation.timing import Workload, load_for_timing, tokens_per_second
from budwood.io.hub import find_model
from budwood.models import CausalLM
from budwood.models.layers import SparseMLP
from budwood.models.loading.weights import HEAD, find_slots
from budwood.training.adapters import add_adapter
from budwood.training.config import FinetuneConfig
from family_shapes import CONFIGS, GGUF_ARCHITECTURES, write_checkpoint, write_gguf
from peer_llama_cpp import LlamaCpp

REFERENCE = "HuggingFaceTB/SmolLM2-360M-Instruct"
PREFILL, DECODE = Workload(1, 512, 0), Workload(1, 1, 32)


def active_weights(model: CausalLM) -> tuple[float, float]:
    """The bytes of the matrices that a new token reads, and the operations of a prompt token on them."""
    sparse = next((module.spec for module in model.modules() if isinstance(module, SparseMLP)), None)
    size = operations = 0.0
    for name, slot in find_slots(model).items():
        if isinstance(slot.value, _core.PackedWeight) and not isinstance(slot.module, nn.Embedding):
            share = sparse.active / sparse.count if sparse and ".experts." in name else 1
            size += share * slot.value.nbytes
            # A prompt reaches neither the head nor the last layer's MLP.
            if name != HEAD and not any(
                f".{model.num_layers - 1}.{mlp}." in name for mlp in ("mlp", "feed_forward")
            ):
                operations += share * 2 * np.prod(slot.value.shape)
    return size, operations


def bandwidth_meter() -> Callable[[], float]:
    """Bytes a second, by the better of a plain pass over 512 MB and a GEMV of that size."""
    threads = bw.get_num_threads()
    array = np.ones((threads, (1 << 27) // threads), np.int32)
    weight, x = _core.PackedWeight(bw.ones(1, 4096).expand(1 << 15, 4096), "f32"), bw.ones(1, 4096)

    def seconds(run: Callable[[], object]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    def measure() -> float:
        with ThreadPoolExecutor(threads) as pool:
            passes = (lambda: list(pool.map(np.max, array)), lambda: _core.linear(x, weight, None))
            return (1 << 29) / min(median(seconds(run) for _ in range(5)) for run in passes)

    return measure


def speed(name: str, folder: Path, runs: int) -> None:
    llm, reference = (load_for_timing(each, [PREFILL], weights="int8") for each in (folder / name, REFERENCE))
    bandwidth = bandwidth_meter()
    for each in (llm, reference):
        tokens_per_second(each, Workload(1, 64, 2))
    timers = [
        lambda: tokens_per_second(llm, PREFILL),
        lambda: tokens_per_second(reference, PREFILL),
        lambda: tokens_per_second(llm, DECODE),
        bandwidth,
    ]
    prefill, reference_prefill, decode, limit = np.median([[run() for run in timers] for _ in range(runs)], 0)
    (size, operations), (_, reference_operations) = active_weights(llm.model), active_weights(reference.model)
    ours, theirs = prefill * operations / 1e9, reference_prefill * reference_operations / 1e9
    print(f"{name}, int8, {_core.isa()}, {bw.get_num_threads()} threads, medians of {runs}")
    print(f"prefill {prefill:.1f} tokens/s: {ours:.0f} GOP/s, {ours / theirs:.0%} of SmolLM2's {theirs:.0f}")
    print(
        f"decode {decode:.1f} tokens/s: {decode * size / 1e9:.1f} GB/s, "
        f"{decode * size / limit:.0%} of {limit / 1e9:.1f}"
    )


def gguf_path(name: str, folder: Path) -> Path:
    return folder / name / "Q8_0.gguf"


def peer_speed(name: str, folder: Path, runs: int) -> None:
    peer = LlamaCpp(gguf_path(name, folder), "Q8_0", bw.get_num_threads())
    for label, workload in (("prefill", PREFILL), ("decode", DECODE)):
        print(f"llama.cpp's {label} {peer.best_from_empty(workload, runs):.1f} tokens/s", flush=True)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def vocabulary(name: str, folder: Path, runs: int) -> None:
    """What the width of the logits costs in sampling, and in the memory of a LoRA step."""
    llm = load_for_timing(folder / name, [DECODE], weights="int8")
    model, prompts = llm.model, DECODE.prompts(llm.model.vocab_size)

    def seconds(**sampling: float) -> float:
        start = time.perf_counter()
        llm.generate(prompts, max_tokens=DECODE.new_tokens, ignore_eos=True, **sampling)
        return time.perf_counter() - start

    ratio = median(seconds(temperature=0.8, top_p=0.95) / seconds(temperature=0) for _ in range(runs))
    print(f"{name}: decoding with top-p takes {ratio:.2f} times as long as greedily")

    (tokens,) = PREFILL.prompts(model.vocab_size)
    add_adapter(model, FinetuneConfig())
    model.hidden(nn.Batch([tokens])).sum().backward()
    body = peak_megabytes()
    model.loss(nn.Batch([tokens]), bw.tensor(tokens)).backward()
    print(
        f"a LoRA step on {len(tokens)} tokens peaks at {peak_megabytes():.0f} MB, and at {body:.0f} MB "
        f"without the head; its logits would take {len(tokens) * model.vocab_size * 4 / 1e6:.0f} MB"
    )


def memory(name: str, folder: Path) -> None:
    llm = bw.LLM(folder / name, weights="int8", prefix_cache=False)
    weights = {id(slot.value): slot.value.nbytes for slot in find_slots(llm.model).values()}
    print(
        f"{name}: {sum(weights.values()) / 1e6:.0f} MB of weights, "
        f"{peak_megabytes():.0f} MB at the peak of loading"
    )
    spec, page = llm.model.kv_spec, llm.model.kv_spec.page_bytes()
    full = nn.KVSpec.of(state for state in spec.states if isinstance(state, nn.KVState) and not state.window)
    for length in (2_000, 20_000):
        scheduler = llm.scheduler()
        (prompt,) = Workload(1, length, 0).prompts(llm.model.vocab_size)
        scheduler.submit(prompt, bw.GenerateConfig(max_tokens=2, ignore_eos=True))
        while not scheduler.stats().generated_tokens:
            scheduler.step()
        growing = -(-length // nn.KVCache.page_tokens) * full.page_bytes()
        other = scheduler.stats().kv_pages_used * page - growing
        print(
            f"{length} tokens: {growing / 1e6:.1f} MB in full attention, "
            f"{other / 1e6:.1f} MB in the other layers"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("files", "speed", "memory", "vocabulary"))
    parser.add_argument("model", choices=CONFIGS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--peer-runs", type=int, default=3, help="0 leaves llama.cpp out")
    options = parser.parse_args()
    name, folder = options.model, options.folder
    wants_peer = options.peer_runs and options.what in ("files", "speed")
    has_peer = wants_peer and CONFIGS[name]["model_type"] in GGUF_ARCHITECTURES
    if not (folder / name).exists():
        write_checkpoint(name, folder / name, find_model(REFERENCE))
    if has_peer and not gguf_path(name, folder).exists():
        write_gguf(name, gguf_path(name, folder))
    if options.what == "memory":
        memory(name, folder)
    elif options.what == "vocabulary":
        vocabulary(name, folder, options.runs)
    elif options.what == "speed":
        speed(name, folder, options.runs)
        if has_peer:  # afterwards, since the memory may not hold both
            peer_speed(name, folder, options.peer_runs)


if __name__ == "__main__":
    main()
