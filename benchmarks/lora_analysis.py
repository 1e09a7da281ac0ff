"""How fast, and in how much memory, adapters are analysed and listed.

The adapter has the 722 modules that kohya's scripts train in SDXL's UNet, at rank 32 in f16.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from budwood import lora
from budwood.io import TensorEntry, stream_tensors
from budwood.io.safetensors.header import encode_header, plan_offsets

# Each attention of the UNet: its name, its width and its count of transformer blocks.
ATTENTIONS = [
    *((f"input_blocks_{i}_1", 640, 2) for i in (4, 5)),
    *((f"input_blocks_{i}_1", 1280, 10) for i in (7, 8)),
    ("middle_block_1", 1280, 10),
    *((f"output_blocks_{i}_1", 1280, 10) for i in (0, 1, 2)),
    *((f"output_blocks_{i}_1", 640, 2) for i in (3, 4, 5)),
]
TEXT_WIDTH = 2048

# The peak that the analysis adds to a process that has its imports and has run BLAS once. Mapped pages count.
MEMORY_PROBE = """
import re, sys, numpy
from budwood.lora import analyze
def status(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
numpy.linalg.svd(numpy.ones((64, 4096)) @ numpy.ones((4096, 64)))
before = status("VmRSS")
report = analyze(sys.argv[1])
print(status("VmHWM") - before)
"""


def sdxl_layers() -> Iterator[tuple[str, int, int]]:
    for attention, width, depth in ATTENTIONS:
        yield from ((f"{attention}_proj_{side}", width, width) for side in ("in", "out"))
        for block in (f"{attention}_transformer_blocks_{i}" for i in range(depth)):
            for name in (
                "attn1_to_q",
                "attn1_to_k",
                "attn1_to_v",
                "attn1_to_out_0",
                "attn2_to_q",
                "attn2_to_out_0",
            ):
                yield f"{block}_{name}", width, width
            yield from ((f"{block}_attn2_to_{name}", width, TEXT_WIDTH) for name in "kv")
            yield f"{block}_ff_net_0_proj", 8 * width, width
            yield f"{block}_ff_net_2", width, 4 * width


def tensor_shapes(layers: list[tuple[str, int, int]], rank: int) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, rows, columns in layers:
        shapes[f"lora_unet_{name}.lora_up.weight"] = (rows, rank)
        shapes[f"lora_unet_{name}.lora_down.weight"] = (rank, columns)
        shapes[f"lora_unet_{name}.alpha"] = ()
    return shapes


def write_adapter(path: Path, layers: list[tuple[str, int, int]], rank: int) -> Path:
    """Random factors whose components fall away, as trained ones do."""
    shapes = tensor_shapes(layers, rank)
    rng = np.random.default_rng(0)
    pool = (rng.standard_normal((1 << 14, rank), np.float32) * 0.02 * 0.9 ** np.arange(rank)).astype(
        np.float16
    )
    with stream_tensors(path, {key: ("F16", shape) for key, shape in shapes.items()}) as writer:
        for key, shape in shapes.items():
            rows_of_pool = pool[rng.integers(1 << 12) :]
            if not shape:
                writer.write(key, np.float16(rank / 2))
            else:
                writer.write(
                    key, rows_of_pool[: shape[0]] if "lora_up" in key else rows_of_pool[: shape[1]].T
                )
    return path


def dense_svd_seconds(path: Path, samples: int) -> float:
    """The time of every module's singular values from its dense f32 change, extrapolated from a few."""
    modules = list(lora.load(path).modules.values())
    modules.sort(key=lambda module: np.prod(module.shape or ()))
    start = time.perf_counter()
    for i in range(samples):  # the middle of each equal slice by size, so that the sample is a fair one
        np.linalg.svd(modules[(2 * i + 1) * len(modules) // (2 * samples)].delta(), compute_uv=False)
    return (time.perf_counter() - start) * len(modules) / samples


def added_memory(path: Path) -> float:
    return int(subprocess.check_output([sys.executable, "-c", MEMORY_PROBE, path])) / 1e6


def listing_seconds(folder: Path, layers: list[tuple[str, int, int]], files: int, ranks: int) -> float:
    """Each file has its own metadata, one of several ranks, and a hole for data that is never read."""
    folder.mkdir()
    for rank in range(1, ranks + 1):
        entries = {
            key: TensorEntry("F16", shape, 2 * math.prod(shape))
            for key, shape in tensor_shapes(layers, rank).items()
        }
        offsets = plan_offsets(entries)
        for index in range(rank - 1, files, ranks):
            tags = {f"10_subject{index}": {f"tag {index} {i}": 1 + i % 30 for i in range(300)}}
            header = encode_header(entries, offsets, {"ss_tag_frequency": json.dumps(tags)})
            path = folder / f"{index}.safetensors"
            path.write_bytes(header)
            os.truncate(path, len(header) + sum(entry.nbytes for entry in entries.values()))
    start = time.perf_counter()
    listing = lora.list_adapters(folder)
    assert all(entry.family == "SDXL" for entry in listing.entries) and str(listing)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the modules, and 20 files")
    quick = parser.parse_args().quick
    layers = list(sdxl_layers())[: 72 if quick else None]
    files, ranks = (20, 4) if quick else (1000, 50)

    def show(label: str, value: str) -> None:
        print(f"{label:58}{value:>12}", flush=True)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        path = write_adapter(folder / "sdxl.safetensors", layers, 32)
        start = time.perf_counter()
        lora.analyze(path).to_dict()
        seconds = time.perf_counter() - start
        dense = dense_svd_seconds(path, 2 if quick else 10)
        show(
            f"Full analysis: {len(layers)} modules, rank 32, {path.stat().st_size / 1e6:.0f} MB",
            f"{seconds:.2f} s",
        )
        show("A dense SVD of each module, extrapolated", f"{dense:.0f} s")
        show("  ratio", f"{dense / seconds:.0f}x")
        listed = listing_seconds(folder / "many", layers, files, ranks)
        show(f"Listing {files:,} such files, of {ranks} different ranks", f"{listed:.1f} s")
        unlike = listing_seconds(folder / "unlike", layers, ranks, ranks) / ranks
        show("  each file whose tensors are unlike any before it", f"{1000 * unlike:.0f} ms")

        show(
            "The largest module's change, in f32",
            f"{max(4 * rows * columns for _, rows, columns in layers) / 1e6:.0f} MB",
        )
        show("Peak memory added by the analysis", f"{added_memory(path):.0f} MB")
        tenfold = [(f"{copy}_{name}", rows, columns) for copy in range(10) for name, rows, columns in layers]
        large = write_adapter(folder / "large.safetensors", tenfold, 32)
        show(
            f"  with ten times the modules, {large.stat().st_size / 1e6:,.0f} MB",
            f"{added_memory(large):.0f} MB",
        )


if __name__ == "__main__":
    main()
