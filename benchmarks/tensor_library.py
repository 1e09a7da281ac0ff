"""A training step of two MLPs beside PyTorch, from the same code and weights, and the pool's behaviour.

Each library is timed with one thread and with all, PyTorch with its plain and its fused SGD; the best counts.
"""

import argparse
import importlib
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import budwood as bw

MODELS = [((16, 32, 4), 16), ((784, 256, 10), 128)]  # widths, batch size

Step = Callable[[], Any]


def training_step(library: Any, widths: tuple[int, int, int], rows: int, fused: bool = False) -> Step:
    def build(nn: Any) -> Any:
        return nn.Sequential(nn.Linear(*widths[:2]), nn.ReLU(), nn.Linear(*widths[1:]))

    bw.manual_seed(0)
    x, y = (library.from_dlpack(each) for each in (bw.randn(rows, widths[0]), bw.randint(widths[2], (rows,))))
    weights = {name: library.from_dlpack(value) for name, value in build(bw.nn).state_dict().items()}
    model, criterion = build(library.nn), library.nn.CrossEntropyLoss()
    model.load_state_dict(weights)
    optimizer = library.optim.SGD(model.parameters(), lr=0.02, fused=fused)

    def step() -> Any:
        optimizer.zero_grad()
        loss = criterion(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def seconds_per_step(step: Step, duration: float) -> float:
    time.sleep(0.02)  # lets the other library's spinning threads go to sleep
    for _ in range(5):
        step()
    count, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < duration:
        step()
        count += 1
    return elapsed / count


def best_times(
    torch: Any, widths: tuple[int, int, int], rows: int, threads: int, rounds: int
) -> tuple[float, float]:
    settings = [
        (library, fused, n)
        for library, fused in [(bw, True), (torch, False), (torch, True)]
        for n in {1, threads}
    ]
    steps = [training_step(library, widths, rows, fused) for library, fused, _ in settings]
    losses = [[step() for _ in range(10)][-1].item() for step in steps]
    if not all(math.isclose(loss, losses[0], rel_tol=1e-4) for loss in losses):
        raise AssertionError(f"the libraries do not train alike: after 10 steps the losses are {losses}")
    times: list[list[float]] = [[] for _ in settings]
    for _ in range(rounds):
        for (library, _, count), step, measured in zip(settings, steps, times, strict=True):
            library.set_num_threads(count)
            measured.append(seconds_per_step(step, 0.1))
    medians = [(setting[0], statistics.median(each)) for setting, each in zip(settings, times, strict=True)]
    ours, theirs = (min(median for library, median in medians if library is side) for side in (bw, torch))
    return ours, theirs


def pool_behaviour(step: Step, steps: int) -> tuple[float, int]:
    """The hit rate in steady training, and how many bytes the pool grew by."""
    for _ in range(10):
        step()
    bw.memory.reset_stats()
    before = bw.memory.stats()
    for _ in range(steps):
        step()
    after = bw.memory.stats()
    return after.hit_rate, after.live_bytes + after.cached_bytes - before.live_bytes - before.cached_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="two rounds in place of nine")
    quick = parser.parse_args().quick
    torch = importlib.import_module("torch")
    threads = bw.get_num_threads()
    print(f"PyTorch {torch.__version__}, up to {threads} threads")
    print("MLP         batch  Budwood µs  PyTorch µs  speed-up  pool hit rate  pool growth")
    for widths, rows in MODELS:
        ours, theirs = best_times(torch, widths, rows, threads, 2 if quick else 9)
        hit_rate, growth = pool_behaviour(training_step(bw, widths, rows), 100 if quick else 1000)
        name = "-".join(map(str, widths))
        figures = (
            f"{ours * 1e6:11.1f} {theirs * 1e6:11.1f} {theirs / ours:8.2f}x {hit_rate:14.1%} {growth:10} B"
        )
        print(f"{name:11} {rows:5} {figures}")


if __name__ == "__main__":
    main()
