"""transformers in f32 and CTranslate2 in int8. Each function returns one that times a workload."""

import time
from collections.abc import Callable
from pathlib import Path

from budwood.generation.timing import Workload

Timer = Callable[[Workload], float]


def _rate(workload: Workload, start: float, first_token: float) -> float:
    if workload.new_tokens:
        return workload.requests * workload.new_tokens / (time.perf_counter() - first_token)
    return workload.requests * workload.prompt_tokens / (first_token - start)


def transformers_timer(folder: Path, threads: int) -> Timer:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    @torch.inference_mode()
    def run(workload: Workload) -> float:
        prompts = torch.tensor(workload.prompts(model.config.vocab_size))
        start = time.perf_counter()
        output = model(prompts, logits_to_keep=1)
        first_token = time.perf_counter()
        for _ in range(workload.new_tokens):
            output = model(output.logits.argmax(-1), past_key_values=output.past_key_values)
        return _rate(workload, start, first_token)

    return run


def ctranslate2_timer(folder: Path, threads: int, scratch: Path) -> Timer:
    import ctranslate2
    from tokenizers import Tokenizer

    converted = ctranslate2.converters.TransformersConverter(str(folder)).convert(
        str(scratch / "ctranslate2"), quantization="int8"
    )
    generator = ctranslate2.Generator(converted, compute_type="int8", intra_threads=threads)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def run(workload: Workload) -> float:
        prompts = [
            list(map(tokenizer.id_to_token, ids)) for ids in workload.prompts(tokenizer.get_vocab_size())
        ]
        times: list[float] = []
        start = time.perf_counter()
        generator.generate_batch(
            prompts,
            min_length=workload.new_tokens + 1,
            max_length=workload.new_tokens + 1,
            include_prompt_in_result=False,
            callback=lambda step: times.append(time.perf_counter()),
        )
        return _rate(workload, start, times[workload.requests - 1])

    return run
