"""Simulated scaling: one step's tasks are timed on one thread, and replayed on more cores than there are.

The replay follows the pool: each thread takes its own run of tasks and then steals. Whatever lies between
launches stays serial. Cores are taken to be independent, so shared caches and memory's limit are left out,
and the result says nothing of decoding one request.
"""

import argparse
import functools
import heapq
import time
from collections import deque
from collections.abc import Sequence
from statistics import median

import budwood as bw
from budwood import _core
from budwood.generation.timing import Workload, load_for_timing, tokens_per_second

# Assumed: a launch, and for each thread the cache line that hands it its tasks.
LAUNCH_SECONDS, SECONDS_PER_THREAD = 1e-6, 0.1e-6


def launch_seconds(width: int, tasks: Sequence[float]) -> float:
    starts = [-(-len(tasks) * thread // width) for thread in range(width + 1)]
    queues = [deque(tasks[starts[thread] : starts[thread + 1]]) for thread in range(width)]
    free = [(0.0, thread) for thread in range(width)]
    for _ in tasks:
        now, thread = heapq.heappop(free)
        queue = next(filter(None, queues[thread:] + queues[:thread]))
        heapq.heappush(free, (now + queue.popleft(), thread))
    return max(free)[0] + LAUNCH_SECONDS + SECONDS_PER_THREAD * width


def simulate(llm: bw.LLM, workload: Workload, cores: int) -> tuple[float, float]:
    """The seconds that the workload would take, and those of them that are serial."""
    bw.set_num_threads(cores)
    total = 0.0

    def work() -> None:
        nonlocal total
        start = time.perf_counter()
        tokens_per_second(llm, workload)
        total = time.perf_counter() - start

    launches = _core.trace_launches(work)
    serial = total - sum(sum(tasks) for _, tasks in launches)
    return serial + sum(launch_seconds(*launch) for launch in launches), serial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--compute", default="fast")
    parser.add_argument("--cores", type=int, nargs="+", default=[2, 8, 16])
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()

    workload = Workload(1, 512, 0)
    llm = load_for_timing(args.model, [workload], weights=args.weights, compute=args.compute)
    run = functools.partial(simulate, llm, workload)
    run(1)
    counts = [1, *args.cores]
    rounds = [[run(cores) for cores in counts] for _ in range(args.runs)]
    for place, cores in enumerate(counts):
        efficiency = median(each[0][0] / each[place][0] / cores for each in rounds)
        serial = median(each[place][1] / each[place][0] for each in rounds)
        print(
            f"{cores:3} simulated cores: prefill at {efficiency:.0%} efficiency; {serial:.0%} of it is serial"
        )


if __name__ == "__main__":
    main()
