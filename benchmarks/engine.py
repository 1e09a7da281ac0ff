"""What the generation engine costs and saves: many adapters, its own overhead, and speculation.

Everything goes through `LLM.generate`, with no prefix cache. The two sides of a ratio alternate, and each
figure is a median.
"""

import argparse
import functools
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, TypeVar

import numpy as np
from safetensors.numpy import save_file

from budwood.generation import LLM, Completion
from budwood.nn import Batch, KVCache
from budwood.tensors import Tensor

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"

PASSAGE = (
    "Budding is done in late summer, when the bark slips easily from the wood. The grower picks a healthy "
    "shoot of this year's growth, trims away its leaves, and slices off one bud with a thin shield of bark. "
    "A cut shaped like a T is made low on the rootstock, the shield is slid under the flaps, and the wound "
    "is bound with tape. If the leaf stalk drops within three weeks, the bud has taken. It sleeps through "
    "the winter, and in spring the stock is cut back just above it, so that all the sap feeds the new shoot."
)
CODE = """def summarize(orders):
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        amount = order.price * order.quantity - order.discount
        totals[order.customer] = totals.get(order.customer, 0) + amount
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    return [{"customer": name, "total": round(total, 2)} for name, total in ranked]
"""
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "seed": 0}
TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "repeat a passage": (f"Repeat the following text exactly, word for word.\n\n{PASSAGE}", {}),
    "edit code": (
        f"Rename this function to `rank_customers`. Show the code only.\n\n```python\n{CODE}```",
        {},
    ),
    "open text, greedy": ("Explain how the tides work, and why they differ from coast to coast.", {}),
    "open text, sampled": ("Write a long story about a lighthouse keeper.", SAMPLED),
}

Result = TypeVar("Result")


class Run(NamedTuple):
    seconds: float
    decode_step: float  # mean seconds from one pass to the next
    outside_model: float  # the share of that spent outside the model's pass


def alternate(sides: Sequence[Callable[[], Result]], repeats: int) -> list[list[Result]]:
    rounds = [[side() for side in sides] for _ in range(repeats)]
    return [list(results) for results in zip(*rounds, strict=True)]


def timed_run(llm: LLM, prompts: list[list[int]], **settings: Any) -> Run:
    forward_step = llm.model.forward_step
    decodes: list[tuple[float, float]] = []

    def timed_step(batch: Batch, cache: KVCache | None) -> Tensor:
        start = time.perf_counter()
        logits = forward_step(batch, cache)
        if len(batch) == len(prompts):
            decodes.append((start, time.perf_counter()))
        return logits

    vars(llm.model)["forward_step"] = timed_step
    start = time.perf_counter()
    llm.generate(prompts, ignore_eos=True, **settings)
    seconds = time.perf_counter() - start
    del vars(llm.model)["forward_step"]
    whole = decodes[-1][0] - decodes[0][0]
    between = sum(later[0] - earlier[1] for earlier, later in itertools.pairwise(decodes))
    return Run(seconds, whole / (len(decodes) - 1), between / whole)


def write_adapter(folder: Path, llm: LLM, seed: int) -> Path:
    """Random factors of rank 8 on every linear layer but the head."""
    rng = np.random.default_rng(seed)
    layers = {path: layer for path, layer in llm.model.adaptable().items() if path.endswith("_proj")}
    factors = {}
    for path, layer in layers.items():
        outputs, inputs = layer.weight.shape
        for name, shape in (("A", (8, inputs)), ("B", (outputs, 8))):
            factors[f"base_model.model.{path}.lora_{name}.weight"] = rng.normal(0, 0.01, shape).astype("f4")
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": list(layers)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def report_adapters(llm: LLM, repeats: int, prompt_length: int, new_tokens: int) -> None:
    with tempfile.TemporaryDirectory() as root:
        for seed in range(4):
            llm.load_adapter(str(seed), write_adapter(Path(root) / str(seed), llm, seed))
    prompts = np.random.default_rng(0).integers(100, 40_000, (16, prompt_length)).tolist()
    run = functools.partial(timed_run, llm, prompts, max_tokens=new_tokens)
    base, adapted = alternate([run, functools.partial(run, adapter=[*"0123"] * 4)], repeats)
    title = f"16 x ({prompt_length} + {new_tokens}), tokens/s"
    print(f"\n{title:<30}{'no adapter':>12}{'4 adapters':>12}{'kept':>8}")
    rates: dict[str, Callable[[Run], float]] = {
        "decode": lambda run: 16 / run.decode_step,
        "whole run": lambda run: 16 * (prompt_length + new_tokens) / run.seconds,
    }
    for name, rate in rates.items():
        without, with_four = (median(map(rate, runs)) for runs in (base, adapted))
        print(f"{name:<30}{without:>12.0f}{with_four:>12.0f}{with_four / without:>8.0%}")


def report_overhead(llm: LLM, repeats: int, new_tokens: int) -> None:
    print(f"\n{'Decode step with top-p':<30}{'step, ms':>12}{'outside, us':>12}{'share':>8}")
    prompt = llm.tokenizer.encode("The lighthouse keeper had")
    for count in (1, 16):
        prompts = [[*prompt, 1000 + number] for number in range(count)]
        runs = [timed_run(llm, prompts, max_tokens=new_tokens, **SAMPLED) for _ in range(repeats)]
        step, share = median(run.decode_step for run in runs), median(run.outside_model for run in runs)
        print(f"{f'batch of {count}':<30}{step * 1e3:>12.2f}{step * share * 1e6:>12.0f}{share:>8.1%}")


def decode_rate(result: Completion) -> float:
    return (len(result.token_ids) - 1) / (result.seconds - result.first_token_seconds)


def report_speculation(title: str, plain: LLM, speculating: LLM, repeats: int, new_tokens: int) -> None:
    print(f"\n{title:<30}{'plain':>12}{'speculating':>12}{'decode':>8}{'whole':>8}{'accepted':>12}")
    for name, (question, settings) in TASKS.items():
        messages = [{"role": "user", "content": question}]
        sides = [
            functools.partial(llm.chat, messages, max_tokens=new_tokens, **settings)
            for llm in (plain, speculating)
        ]
        slow, fast = alternate(sides, repeats)
        if slow != fast:
            raise SystemExit(f"speculation changed the answer to: {question}")
        without, with_drafts = (median(map(decode_rate, results)) for results in (slow, fast))
        whole = median(result.seconds for result in slow) / median(result.seconds for result in fast)
        drafts = f"{fast[0].speculation.accepted}/{fast[0].speculation.proposed}"
        ratios = f"{with_drafts / without:>7.2f}x{whole:>7.2f}x"
        print(f"{name:<30}{without:>12.1f}{with_drafts:>12.1f}{ratios}{drafts:>12}")


def main() -> None:
    parts = ["adapters", "overhead", "lookup", "draft"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one short run of each")
    parser.add_argument("--weights", default="auto", choices=["auto", "f32", "int8", "int4"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    repeats, length = (1, 32) if arguments.quick else (arguments.repeats, 128)

    def load(model: str, draft: str | LLM | None = None) -> LLM:
        llm = LLM(
            model, weights=arguments.weights, threads=arguments.threads, draft=draft, prefix_cache=False
        )
        llm.generate("Warm up.", max_tokens=8)
        return llm

    print(f"{SMALL}, weights {arguments.weights}, {arguments.threads} threads")
    small = load(SMALL)
    if "adapters" in arguments.only:
        report_adapters(small, repeats, length, length // 2)
    if "overhead" in arguments.only:
        report_overhead(small, repeats, length // 2)
    if "lookup" in arguments.only:
        report_speculation("Lookup, tokens/s", small, load(SMALL, "lookup"), repeats, length)
    if "draft" in arguments.only:
        report_speculation("360M drafted by 135M, tokens/s", load(LARGE), load(LARGE, small), repeats, length)


if __name__ == "__main__":
    main()
