"""A long prompt alone, and then with a stream running beside it and a short chat arriving behind it."""

import argparse
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import budwood as bw
from budwood.generation.engine.budget import StepBudget

QUESTION = [{"role": "user", "content": "Name three fruit trees."}]


def lone_seconds(llm: bw.LLM, prompt: list[int]) -> list[float]:
    """Budgeted by cost, and in fixed chunks of 512. They take turns, so that any drift hits both."""
    budgeted, fixed = llm.scheduler(), llm.scheduler()
    fixed._scheduler._budget = StepBudget(step=10**9, doubling_depth=10**9)
    seconds = {budgeted: 0.0, fixed: 0.0}
    for scheduler in seconds:
        scheduler.submit(prompt, bw.GenerateConfig(max_tokens=1))
    while busy := [scheduler for scheduler in seconds if not scheduler.idle]:
        scheduler, start = min(busy, key=seconds.get), time.perf_counter()
        scheduler.step()
        seconds[scheduler] += time.perf_counter() - start
    return list(seconds.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=7000)
    parser.add_argument("--chat-tokens", type=int, default=16)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    llm = bw.LLM(options.model, threads=options.threads, prefix_cache=False)
    prompt = np.random.default_rng(0).integers(100, 10_000, options.tokens).tolist()

    def long_prompt() -> float:
        return llm.generate(prompt, max_tokens=1)[0].seconds

    def short_chat(delay: float = 0) -> float:
        time.sleep(delay)
        return llm.chat(QUESTION, max_tokens=options.chat_tokens, ignore_eos=True).seconds

    short_chat()
    alone, fixed = lone_seconds(llm, prompt)
    print(
        f"alone: long prompt {alone:.2f} s ({fixed:.2f} s in fixed chunks), short chat {short_chat():.2f} s"
    )

    def report(name: str, seconds: float) -> None:
        print(f"  {name}: {seconds:.2f} s, 1/{alone / seconds:.0f} of the lone prompt's time")

    with ThreadPoolExecutor() as pool:
        long = pool.submit(long_prompt)
        chats = [short_chat(alone / 7) for _ in range(5)]
        print(f"with five short chats: long prompt {long.result():.2f} s")
        report("slowest short chat", max(chats))

        stream = llm.stream(QUESTION, ignore_eos=True)
        next(stream)
        long, times = pool.submit(long_prompt), [time.perf_counter()]
        times += (time.perf_counter() for _ in itertools.takewhile(lambda _: not long.done(), stream))
        stream.close()
        print(f"with a stream: long prompt {long.result():.2f} s")
        report("longest gap", float(np.diff(times).max()))


if __name__ == "__main__":
    main()
