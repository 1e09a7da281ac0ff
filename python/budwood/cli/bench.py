"""`budwood bench`."""

import json
from typing import Annotated

import typer

from budwood.cli import options


def command(
    model: options.Model,
    compute: options.Compute,
    kv: options.Kv = "f16",
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The length of the timed prompt.")] = 512,
    new_tokens: Annotated[int, typer.Option(min=1, help="Tokens that each request decodes.")] = 128,
    requests: Annotated[int, typer.Option(min=1, help="Requests that decode together.")] = 1,
    context: Annotated[int, typer.Option(min=1, help="Tokens before those that are decoded.")] = 1,
    runs: Annotated[int, typer.Option(min=1, help="Runs to take the median of.")] = 5,
    as_json: options.Json = False,
) -> None:
    """Measure prefill and decode on this machine, in tokens per second.

    Example: budwood bench --model HuggingFaceTB/SmolLM2-135M-Instruct --weights int8
    """
    from statistics import median

    from budwood import _core
    from budwood.errors import InvalidArgumentError
    from budwood.generation.timing import Workload, load_for_timing, tokens_per_second

    workloads = {"prefill": Workload(1, prompt_tokens, 0), "decode": Workload(requests, context, new_tokens)}
    llm = load_for_timing(model, list(workloads.values()), kv=kv, **vars(compute))
    longest = max(prompt_tokens, context + new_tokens) + 1
    if longest > llm.model.context_length:
        raise InvalidArgumentError(
            f"this needs a context of {longest} tokens, and the model has {llm.model.context_length}; "
            "lower --prompt-tokens, --context or --new-tokens"
        )
    tokens_per_second(llm, Workload(1, 1, 1))  # records the step
    rates = {name: median(tokens_per_second(llm, w) for _ in range(runs)) for name, w in workloads.items()}

    weights = compute.weights
    used = min(compute.threads or _core.get_num_threads(), _core.get_num_threads())
    if as_json:
        print(json.dumps({"instruction_set": _core.isa(), "threads": used, "weights": weights, **rates}))
        return
    print(f"{_core.isa()} kernels, {used} threads, {weights} weights, median of {runs}")
    print(f"prefill {rates['prefill']:9.1f} tokens/s  (1 x {prompt_tokens} tokens)")
    print(f"decode  {rates['decode']:9.1f} tokens/s  ({requests} x {new_tokens} tokens after {context})")
