"""Resident memory and time to open a 1 GB file, to save it, and to list a thousand adapters.

The peers are the safetensors package and, if it is installed, PyTorch. Each memory figure is the rise in
a fresh process's peak, so Linux is needed. The files are in the page cache.
"""

import argparse
import importlib.util
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from budwood import io

TENSORS = 256
LIMIT_MEGABYTES = 20


def megabytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def prepare(case: str, path: Path) -> Callable[[], Any]:
    """Do a case's imports and set-up, and return the part to measure."""
    if case == "safetensors.numpy.load_file":
        return lambda: safetensors.numpy.load_file(path)
    if case == "safetensors.torch.load_file":
        load_file = importlib.import_module("safetensors.torch").load_file
        return lambda: load_file(path)
    if case == "torch.load(mmap=True)":
        torch = importlib.import_module("torch")
        return lambda: torch.load(path, mmap=True)
    tensors = importlib.import_module("budwood.tensors")
    if case == "bw.save":
        model = {name: tensors.ones(*entry.shape) for name, entry in io.open_tensors(path).entries.items()}
        return lambda: io.save(model, path.with_name("saved"))
    return lambda: io.load(path)


def measure(case: str, path: Path) -> tuple[float, float]:
    work = prepare(case, path)
    Path("/proc/self/clear_refs").write_text("5")  # lowers the peak to what is resident now
    before, start = megabytes("VmRSS"), time.perf_counter()
    _kept = work()
    return time.perf_counter() - start, megabytes("VmHWM") - before


def large_file(folder: Path, nbytes: int) -> None:
    shape = (nbytes // TENSORS // 4096, 1024)
    path, block = folder / "large.safetensors", np.ones(shape, np.float32)
    io.save({f"layers.{index}.weight": block for index in range(TENSORS)}, path)
    cases = [("bw.load", path), ("safetensors.numpy.load_file", path)]
    if importlib.util.find_spec("torch"):
        torch, pickled = importlib.import_module("torch"), folder / "large.pt"
        torch.save({name: torch.from_numpy(t.numpy()) for name, t in io.load(path).items()}, pickled)
        cases += [
            ("safetensors.torch.load_file", path),
            ("bw.load", pickled),
            ("torch.load(mmap=True)", pickled),
        ]

    print(f"{f'{path.stat().st_size / 1e6:,.0f} MB in {TENSORS} tensors':44}{'ms':>9}{'added MB':>10}")
    for case, file in (*cases, ("bw.save", path)):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds, added = pool.apply(measure, (case, file))
        print(f"{case:30}{file.suffix:14}{seconds * 1e3:9.1f}{added:10.1f}")
        if case.startswith("bw.") and added >= LIMIT_MEGABYTES:
            raise SystemExit(f"{case} must add under {LIMIT_MEGABYTES} MB")


def many_files(folder: Path, count: int) -> None:
    factor = np.ones((4, 64), np.float16)
    paths = [folder / f"adapter-{index}.safetensors" for index in range(count)]
    io.save(
        {f"lora_unet_blocks_{index}_attn_to_q.lora_down.weight": factor for index in range(792)}, paths[0]
    )
    for path in paths[1:]:
        os.link(paths[0], path)

    def ours(path: Path) -> dict[str, Any]:
        return io.open_tensors(path).entries

    def theirs(path: Path) -> dict[str, Any]:
        with safetensors.safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  (it is no dict)
            return {name: (part.get_dtype(), part.get_shape()) for name, part in slices.items()}

    print(f"\n{f'Dtypes and shapes of {count:,} files of 792 tensors':44}{'ms':>9}")
    for label, read in (("bw.io.open_tensors", ours), ("safetensors.safe_open", theirs)):
        start = time.perf_counter()
        for path in paths:
            read(path)
        print(f"{label:44}{(time.perf_counter() - start) * 1e3:9.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a 64 MB file and 50 adapters")
    parser.add_argument("--folder", type=Path, help="where to write 3 GB for a moment")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        large_file(Path(folder), 1 << 26 if options.quick else 1 << 30)
        many_files(Path(folder), 50 if options.quick else 1000)


if __name__ == "__main__":
    main()
