"""`budwood bench`."""

import json
from typing import TYPE_CHECKING

from budwood.cli import options
from budwood.cli.declaring import Values, count, flag, subcommand

if TYPE_CHECKING:
    from budwood.generation.llm import LLM
    from budwood.generation.timing import Workload


@subcommand("bench")
@options.model
@options.kv
@count("--prompt-tokens", default=512, help="The length of the timed prompt.")
@count("--new-tokens", default=128, help="Tokens that each request decodes.")
@count("--requests", default=1, help="Requests that decode together.")
@count("--context", default=1, help="Tokens before those that are decoded.")
@count("--runs", default=5, help="Runs to take the median of.")
@flag("--sweep", help="Measure on 1, 2, 4 and so on up to all of the threads.")
@options.as_json
@options.compute
def command(
    model: str,
    kv: str,
    prompt_tokens: int,
    new_tokens: int,
    requests: int,
    context: int,
    runs: int,
    sweep: bool,
    as_json: bool,
    compute: Values,
) -> None:
    """Measure prefill and decode on this machine, in tokens per second.

    Example: budwood bench --model HuggingFaceTB/SmolLM2-135M-Instruct --weights int8
    """
    from statistics import median

    from budwood import _core
    from budwood.errors import InvalidArgumentError
    from budwood.generation.timing import Workload, load_for_timing, tokens_per_second

    workloads = {"prefill": Workload(1, prompt_tokens, 0), "decode": Workload(requests, context, new_tokens)}
    llm = load_for_timing(model, list(workloads.values()), kv=kv, **compute)
    longest = max(prompt_tokens, context + new_tokens) + 1
    if longest > llm.model.context_length:
        raise InvalidArgumentError(
            f"this needs a context of {longest} tokens, and the model has {llm.model.context_length}; "
            "lower --prompt-tokens, --context or --new-tokens"
        )
    tokens_per_second(llm, Workload(1, 1, 1))  # records the step
    used = min(compute["threads"] or _core.get_num_threads(), _core.get_num_threads())
    counts = [2**power for power in range((used - 1).bit_length()) if sweep] + [used]
    # The counts take turns, so that a change in the machine's load touches them all.
    rounds = [[_measure(llm, workloads, count) for count in counts] for _ in range(runs)]
    by_count = {
        count: {name: median(run[name] for run in own) for name in workloads}
        for count, own in zip(counts, zip(*rounds, strict=True), strict=True)
    }
    rates = by_count[used]

    if as_json:
        facts = {"instruction_set": _core.isa(), **compute, "threads": used, "kv": kv, **rates}
        facts["replay_obstacle"] = llm.model.replay_obstacle
        if sweep:
            facts["sweep"] = [{"threads": count, **each} for count, each in by_count.items()]
        print(json.dumps(facts))
        return
    settings = f"{compute['weights']} weights, {compute['compute']} compute, {kv} KV"
    print(f"{_core.isa()} kernels, {used} threads, {settings}, median of {runs}")
    print(f"prefill {rates['prefill']:9.1f} tokens/s  (1 x {prompt_tokens} tokens)")
    print(f"decode  {rates['decode']:9.1f} tokens/s  ({requests} x {new_tokens} tokens after {context})")
    if obstacle := llm.model.replay_obstacle:
        print(f"steps ran call by call, since a replay cannot repeat {obstacle}")
    if sweep:
        _print_sweep(by_count)


def _measure(llm: "LLM", workloads: "dict[str, Workload]", threads: int) -> dict[str, float]:
    from budwood import _core
    from budwood.generation.timing import tokens_per_second

    before = _core.get_num_threads()
    _core.set_num_threads(threads)
    try:
        return {name: tokens_per_second(llm, workload) for name, workload in workloads.items()}
    finally:
        _core.set_num_threads(before)


def _print_sweep(by_count: dict[int, dict[str, float]]) -> None:
    """Efficiency is the speed over that of one thread times the threads."""
    print("\nthreads" + "".join(f"{name:>11}  efficiency" for name in by_count[1]))
    for threads, rates in by_count.items():
        cells = (f"{rate:11.1f}{rate / by_count[1][name] / threads:12.0%}" for name, rate in rates.items())
        print(f"{threads:7}" + "".join(cells))
