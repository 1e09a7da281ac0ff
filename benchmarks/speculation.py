"""Greedy chat with a draft, against the same requests without one. The tokens must be equal."""

import argparse
import time

import budwood as bw

# Model-written.
QUESTIONS = (
    "Explain how a fruit tree is grafted, step by step.",
    "Write a Python function that merges two sorted lists.",
    "Write a short email asking a colleague to move our meeting to Friday.",
    "What were the main causes of the French Revolution?",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--compute", default="fast")
    parser.add_argument("--max-tokens", type=int, default=96)
    args = parser.parse_args()

    options = {"weights": args.weights, "compute": args.compute, "prefix_cache": False}
    sides = {
        "plain": bw.LLM(args.model, **options),
        "drafted": bw.LLM(args.model, draft=args.draft, **options),
    }
    for llm in sides.values():
        llm.generate("Hello", max_tokens=3)
    seconds, tokens = dict.fromkeys(sides, 0.0), 0
    for question in QUESTIONS:
        answers = []
        for name, llm in sides.items():
            start = time.perf_counter()
            answer = llm.chat(
                [{"role": "user", "content": question}], max_tokens=args.max_tokens, temperature=0
            )
            seconds[name] += time.perf_counter() - start - answer.first_token_seconds
            answers.append(answer.token_ids)
        if answers[0] != answers[1]:
            raise SystemExit(f"the draft changed the answer to {question!r}")
        tokens += len(answers[0]) - 1
    rates = ", ".join(f"{name} {tokens / each:.1f}" for name, each in seconds.items())
    print(f"{seconds['plain'] / seconds['drafted']:.2f}x; tokens/s: {rates}")
    print(sides["drafted"].stats().speculation)


if __name__ == "__main__":
    main()
