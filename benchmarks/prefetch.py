"""The loader with 0, 2 and 4 workers: equal checksums are asserted, and times are only recorded."""

import argparse
import hashlib
import statistics
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import budwood as bw
from budwood import nn
from budwood.data import DataLoader, TensorDataset

WORKERS = (0, 2, 4)

# A workload takes the loader's options and sets up. What it returns is timed, and gives a checksum.
Workload = Callable[[dict[str, Any]], Callable[[], str]]


class CostlyRows:
    """Stands in for decoding: each row takes a few milliseconds of native code that releases the GIL."""

    text = " ".join(str(number * number) for number in range(6000)).encode()

    def __len__(self) -> int:
        return 64

    def __getitem__(self, index: int) -> bw.Tensor:
        checksum = zlib.crc32(zlib.compress(self.text[index:]))
        return bw.rand(32) + checksum % 1000


def costly_fetch(options: dict[str, Any]) -> Callable[[], str]:
    loader = DataLoader(CostlyRows(), batch_size=4, seed=0, **options)

    def consume() -> str:
        checksum = hashlib.sha256()
        for batch in loader:
            checksum.update((batch.T @ batch).softmax(1).numpy().tobytes() + batch.numpy().tobytes())
        return checksum.hexdigest()

    return consume


def bare_threads() -> None:
    """The floor for a loader on two cores: two threads only read the rows, each taking the next one."""
    rows = CostlyRows()
    indices = iter(range(len(rows)))
    threads = [threading.Thread(target=lambda: [rows[index] for index in indices]) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def small_training(options: dict[str, Any]) -> Callable[[], str]:
    bw.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = bw.optim.SGD(model.parameters(), lr=0.02)
    dataset = TensorDataset(bw.randn(512, 16), bw.randint(4, (512,)))
    loader = DataLoader(dataset, batch_size=16, shuffle=True, seed=0, **options)

    def train() -> str:
        model.fit(loader, epochs=3, optimizer=optimizer)
        return hashlib.sha256(b"".join(p.numpy().tobytes() for p in model.parameters())).hexdigest()

    return train


def report(name: str, workload: Workload, runs: int, floor: Callable[[], None] | None = None) -> None:
    times: dict[int | str, list[float]] = defaultdict(list)
    busy: dict[int | str, list[float]] = defaultdict(list)

    def timed(setting: int | str, run: Callable[[], Any]) -> Any:
        started, used = time.perf_counter(), time.process_time()
        result = run()
        times[setting].append(1e3 * (time.perf_counter() - started))
        busy[setting].append(1e3 * (time.process_time() - used) / times[setting][-1])
        return result

    checksums = set()
    for _ in range(1 + runs):  # the settings take turns, so that drift in the machine's speed hits all alike
        for workers in WORKERS:
            checksums.add(timed(workers, workload({"num_workers": workers, "prefetch_depth": 2 * workers})))
        if floor:
            timed("floor", floor)
    if len(checksums) != 1:
        raise AssertionError(f"{name}: the checksums differ between workers or runs: {sorted(checksums)}")
    print(f"\n{name} (checksum {checksums.pop()[:12]}, equal in all runs)")
    print("workers  median ms      quartiles ms  time ratio  cores busy")
    for workers, measured in times.items():
        low, median, high = statistics.quantiles(measured[1:], method="inclusive")
        ratio = median / statistics.median(times[0][1:])
        cores = statistics.median(busy[workers][1:])
        print(f"{workers:>7} {median:10.2f} {low:8.2f} {high:8.2f} {ratio:11.2f} {cores:11.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="two runs in place of 25")
    runs = 2 if parser.parse_args().quick else 25
    report("64 costly rows in batches of 4", costly_fetch, runs, floor=bare_threads)
    report("3 epochs of a 16-32-4 MLP on 512 rows", small_training, runs)


if __name__ == "__main__":
    main()
