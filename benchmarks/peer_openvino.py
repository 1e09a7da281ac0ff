"""OpenVINO GenAI, on the GGUF file that llama.cpp made. It takes one request at a time here."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from budwood.generation.timing import Workload


def openvino_timer(gguf_file: Path, vocab_size: int, threads: int) -> Callable[[Workload], float]:
    """A function that runs a workload and returns tokens/s."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # so that it reports to no one
    import openvino
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = False, 512
    pipeline = genai.LLMPipeline(gguf_file, "CPU", INFERENCE_NUM_THREADS=threads, scheduler_config=scheduler)

    def seconds(workload: Workload, tokens: int) -> float:
        prompt = openvino.Tensor(np.array(workload.prompts(vocab_size)))
        start = time.perf_counter()
        pipeline.generate(prompt, max_new_tokens=tokens, ignore_eos=True)
        return time.perf_counter() - start

    def run(workload: Workload) -> float:
        prefill = seconds(workload, 1)
        if not workload.new_tokens:
            return workload.prompt_tokens / prefill
        return workload.new_tokens / (seconds(workload, workload.new_tokens + 1) - prefill)

    run(Workload(1, 64, 2))
    return run
