"""What using Budwood costs besides its speed: start-up, memory, and sharing the cores."""

import argparse
import os
import subprocess
import sys
import time
from statistics import median

from budwood.generation.timing import Workload, load_for_timing, tokens_per_second

# A child inherits its parent's ru_maxrss, so the peak comes from /proc.
PREFILL = """
import re, sys, budwood as bw
model, weights, tokens = sys.argv[1:]
llm = bw.LLM(model, weights=weights)
llm.generate([[7] * int(tokens)], max_tokens=1)
spec = llm.model.kv_spec
packed = sum({id(layer.weight): layer.weight.nbytes for layer in llm.model.adaptable().values()}.values())
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(peak, packed, int(tokens) * spec.layers * spec.kv_heads * spec.head_dim * 4)
"""
TRANSFORMERS = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
inputs = AutoTokenizer.from_pretrained(sys.argv[1])("Hello", return_tensors="pt")
AutoModelForCausalLM.from_pretrained(sys.argv[1]).generate(**inputs, max_new_tokens=1)
"""


def python(*arguments: str) -> str:
    """Run offline, and with compiled bytecode, as an installed package has it."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


def start_up(model: str, runs: int) -> None:
    generate = ("-m", "budwood", "generate", "Hello", "--model", model, "--max-tokens", "1", "--weights")
    cases = {
        "import numpy": ("-c", "import numpy"),
        "import budwood": ("-c", "import budwood"),
        "... and make a tensor": ("-c", "import budwood; budwood.zeros(1)"),
        "budwood --help": ("-m", "budwood", "--help"),
        **{f"first token, {weights}": (*generate, weights) for weights in ("auto", "int8", "int4")},
        "first token, transformers": ("-c", TRANSFORMERS, model),
    }
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(runs + 1):
        for name, arguments in cases.items():
            start = time.perf_counter()
            python(*arguments)
            seconds[name].append(time.perf_counter() - start)
    for name, times in seconds.items():
        print(f"{name:28}{median(times[1:]):7.3f} s from process start to exit", flush=True)


def memory(model: str) -> None:
    for weights, tokens in (("auto", 512), ("int4", 512), *(("int8", n) for n in (512, 2048, 4096, 8191))):
        peak, packed, kv = (int(n) / 1e6 for n in python("-c", PREFILL, model, weights, str(tokens)).split())
        print(
            f"{weights}, {tokens:4} tokens: peak {peak:.0f} MB = weights {packed:.0f} + KV {kv:.0f} "
            f"+ {peak - packed - kv:.0f}",
            flush=True,
        )


def beside_busy_processes(model: str, runs: int) -> None:
    workloads = {"prefill": Workload(1, 512, 0), "decode": Workload(1, 1, 128)}
    llm = load_for_timing(model, list(workloads.values()), weights="int8")

    def rate(workload: Workload, busy: int) -> float:
        spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy)]
        try:
            return tokens_per_second(llm, workload)
        finally:
            for spinner in spinners:
                spinner.kill()
                spinner.wait()

    for name, workload in workloads.items():
        quiet, one, two = map(
            median, zip(*([rate(workload, n) for n in range(3)] for _ in range(runs)), strict=True)
        )
        print(f"int8 {name}: {quiet / one:.2f}x slower beside a busy process, {quiet / two:.2f}x beside two")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    beside_busy_processes(args.model, args.runs)  # first, since it may download the model
    start_up(args.model, args.runs)
    memory(args.model)


if __name__ == "__main__":
    main()
