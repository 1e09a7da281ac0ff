"""Timing prefill and decode through the public `LLM.generate`."""

import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from budwood.generation.engine.limits import SchedulerLimits
from budwood.generation.llm import LLM


class Workload(NamedTuple):
    """Requests of equal length. With no new tokens the prompts are timed; otherwise only the decoding is."""

    requests: int
    prompt_tokens: int
    new_tokens: int

    def prompts(self, vocab_size: int) -> list[list[int]]:
        """Arbitrary tokens, different in each request."""
        return [
            [(101 + 7919 * request + 31 * position) % vocab_size for position in range(self.prompt_tokens)]
            for request in range(self.requests)
        ]


def load_for_timing(model: str | os.PathLike[str], workloads: Sequence[Workload], **options: Any) -> LLM:
    """An `LLM` that reuses no prompt, and takes a whole batch of prompts in one step, before any decoding."""
    defaults = SchedulerLimits()
    together = [w.requests * w.prompt_tokens for w in workloads if w.requests > 1]
    limits = SchedulerLimits(
        max_running=max(defaults.max_running, *(w.requests for w in workloads)),
        max_step_tokens=max([defaults.max_step_tokens, *together]),
    )
    return LLM(model, prefix_cache=False, limits=limits, **options)


def tokens_per_second(llm: LLM, workload: Workload) -> float:
    """Run the workload once, greedily."""
    prompts = workload.prompts(llm.model.vocab_size)
    start = time.perf_counter()
    results = llm.generate(prompts, max_tokens=workload.new_tokens + 1, temperature=0, ignore_eos=True)
    end = time.perf_counter()
    if workload.new_tokens:
        prefill = min(result.first_token_seconds for result in results)
        return workload.requests * workload.new_tokens / (end - start - prefill)
    return workload.requests * workload.prompt_tokens / (end - start)
