"""Fine-tuning beside PyTorch with PEFT: speed, peak memory and losses, each run in its own process.

The recipe is LoRA of rank 8 and alpha 16 on every linear layer but the head, batches of 4 in file order, and
AdamW falling linearly from 1e-3 over 100 steps. The targets shown are for WikiSQL's rows (--data).
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
RECIPE = ("--lr", "1e-3", "--batch-size", "4", "--schedule", "linear", "--warmup", "0", "--no-shuffle")
GB_PER_RSS_UNIT = 1e-9 if sys.platform == "darwin" else 1024e-9


@dataclass
class Outcome:
    records: list[dict[str, Any]]
    peak_gb: float
    wall_seconds: float
    valid_loss: float | None = None
    exact_match: float | None = None

    @property
    def losses(self) -> list[float]:
        return [record["loss"] for record in self.records]

    @property
    def seconds(self) -> float:
        return float(sum(record["seconds"] for record in self.records))

    @property
    def speed(self) -> float:
        return float(sum(record["tokens"] for record in self.records) / self.seconds)


def run(*command: object) -> tuple[str, float, float]:
    """A command's output, its peak memory in GB, and its time."""
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=log, text=True)
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read()}")
    return output, usage.ru_maxrss * GB_PER_RSS_UNIT, time.perf_counter() - started


def show(label: str, figure: str, target: str = "") -> None:
    print(f"  {label:<44}{figure:>16}   {target}".rstrip(), flush=True)


def median_run(outcomes: Sequence[Outcome]) -> Outcome:
    return sorted(outcomes, key=lambda outcome: outcome.speed)[len(outcomes) // 2]


def largest_gap(ours: Outcome, theirs: Outcome, steps: int) -> float:
    pairs = zip(ours.losses[:steps], theirs.losses[:steps], strict=True)
    return max(abs(a - b) / b for a, b in pairs)


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.quick: bool = options.quick
        self.threads: int = options.threads
        self.repeats: int = options.repeats
        self.scratch = scratch
        self.out = scratch / "out"
        self.initial = scratch / "initial"
        self.data: Path = options.data
        if self.quick:
            self.data = scratch / "data"
            self.data.mkdir()
            for name, count in (("train.jsonl", 80), ("valid.jsonl", 4), ("test.jsonl", 2)):
                lines = (options.data / name).read_bytes().splitlines(keepends=True)
                (self.data / name).write_bytes(b"".join(lines[:count]))
        self.train = self.data / "train.jsonl"

    def budwood(
        self, data: Path, steps: int, *flags: object, model: str = SMALL, threads: int = 0, ranks: int = 1
    ) -> Outcome:
        launcher = [mpiexec(), "-n", ranks] if ranks > 1 else []
        _, peak, seconds = run(
            *(*launcher, sys.executable, "-m", "budwood", "finetune", "--model", model, "--data", data),
            *("--out", self.out, "--overwrite", "--no-plot", "--threads", threads or self.threads),
            *("--steps", steps, *RECIPE, *flags),
        )
        records = [json.loads(line) for line in (self.out / "metrics.jsonl").read_text().splitlines()]
        return Outcome(records, peak, seconds, records[-1].get("valid_loss"))

    def scored_budwood(self, steps: int, weights: str, score: bool, compute: str = "precise") -> Outcome:
        precision = ("--weights", weights, "--compute", compute)
        outcome = self.budwood(self.data, steps, "--adapter", self.initial, *precision)
        if score:
            output, _, _ = run(
                *(sys.executable, "-m", "budwood", "eval", "--model", SMALL, "--adapter", self.out, "--json"),
                *("--data", self.data / "test.jsonl", "--exact-match", *precision),
            )
            outcome.exact_match = json.loads(output)["exact_match"]
        return outcome

    def peer(self, steps: int, layout: str, score: bool = False, dtype: str = "float32") -> Outcome:
        job = {"model": SMALL, "data": str(self.data), "initial_adapter": str(self.initial), "score": score}
        job |= {"steps": steps, "layout": layout, "dtype": dtype, "threads": self.threads}
        output, _, seconds = run(sys.executable, HERE / "finetune_peer.py", json.dumps(job))
        result = json.loads(output.splitlines()[-1])
        peak = result["peak"] * GB_PER_RSS_UNIT
        return Outcome(result["records"], peak, seconds, result.get("valid_loss"), result.get("exact_match"))

    def recipe(self) -> None:
        """The whole recipe from one initial adapter, on both sides, and over an int8 base."""
        steps = 3 if self.quick else 100
        sides: dict[str, Callable[[bool], Outcome]] = {
            "PEFT, padded": lambda _: self.peer(steps, "padded"),
            "Budwood": lambda score: self.scored_budwood(steps, "auto", score),
            "PEFT, packed, labelled logits only": lambda score: self.peer(steps, "packed", score),
            "Budwood, int8 base": lambda score: self.scored_budwood(steps, "int8", score),
            "Budwood, int8 base, fast": lambda score: self.scored_budwood(steps, "int8", score, "fast"),
        }
        rounds = [[side(repeat == 0) for side in sides.values()] for repeat in range(self.repeats)]
        padded, ours, packed, int8, fast = medians = [median_run(runs) for runs in zip(*rounds, strict=True)]
        print(f"  {'':<36}{'tokens/s':>9}{'peak GB':>9}{'valid loss':>12}{'exact match':>13}")
        for name, median, first in zip(sides, medians, rounds[0], strict=True):
            scores = (
                "" if first.exact_match is None else f"{first.valid_loss:>12.4f}{first.exact_match:>13.0%}"
            )
            print(f"  {name:<36}{median.speed:>9.0f}{median.peak_gb:>9.2f}{scores}")
        for name, peer in (("padded", padded), ("packed", packed)):
            show(f"speed over PEFT's, {name}", f"{ours.speed / peer.speed:.2f}x", "2.2x or more")
            show(f"memory over PEFT's, {name}", f"{ours.peak_gb / peer.peak_gb:.2f}x", "0.33x or less")
        assert ours.valid_loss is not None and int8.valid_loss is not None and fast.valid_loss is not None
        show("validation loss", f"{ours.valid_loss:.4f}", "0.21 or less")
        show("largest gap to PEFT's first 20 losses", f"{largest_gap(ours, padded, 20):.4%}", "within 1%")
        show("int8: speed over that as stored", f"{int8.speed / ours.speed:.2f}x", "1x or more")
        show("int8: memory over that as stored", f"{int8.peak_gb / ours.peak_gb:.2f}x", "below 1x")
        show("int8: change in validation loss", f"{int8.valid_loss - ours.valid_loss:+.4f}", "within 0.02")
        show("fast: change in validation loss", f"{fast.valid_loss - ours.valid_loss:+.4f}", "within 0.005")

    def fast(self) -> None:
        """The recipe on an int8 base with fast products, beside tuned PEFT. That in bf16 may be very slow."""
        steps = 2 if self.quick else 100
        flags = ("--adapter", self.initial, "--weights", "int8", "--compute", "fast")
        sides: dict[str, Callable[[], Outcome]] = {
            "PEFT in f32": lambda: self.peer(steps, "packed"),
            "Budwood": lambda: self.budwood(self.data, steps, *flags),
            "PEFT in bf16": lambda: self.peer(min(steps, 12), "packed", dtype="bfloat16"),
        }
        rounds = [[side() for side in sides.values()] for _ in range(self.repeats)]
        f32, ours, bf16 = (median_run(runs) for runs in zip(*rounds, strict=True))
        show(
            "tokens/s: Budwood, PEFT in f32 and in bf16",
            f"{ours.speed:.0f}, {f32.speed:.0f}, {bf16.speed:.0f}",
        )
        show("peak GB, likewise", f"{ours.peak_gb:.2f}, {f32.peak_gb:.2f}, {bf16.peak_gb:.2f}")
        show("validation loss", f"{ours.valid_loss:.4f}", "within 0.005 of the recipe's")
        for name, peer, target in (("f32", f32, "4x or more"), ("bf16", bf16, "2.4x or more")):
            show(f"speed over PEFT's in {name}", f"{ours.speed / peer.speed:.2f}x", target)

    def agreement(self) -> None:
        """Twenty steps from one initial adapter. The recipe shows this too; this part is the short way."""
        steps = 2 if self.quick else 20
        theirs = self.peer(steps, "padded")
        ours = self.budwood(self.train, steps, "--adapter", self.initial)
        show(f"largest gap to PEFT's {steps} losses", f"{largest_gap(ours, theirs, steps):.4%}", "within 1%")
        show("tokens/s: Budwood, PEFT", f"{ours.speed:.0f}, {theirs.speed:.0f}")

    def long(self) -> None:
        """Long rows at batch 1 with activation checkpointing."""
        length, model = (256, SMALL) if self.quick else (2048, LARGE)
        text = " ".join(
            json.loads(line)["prompt"] for line in self.train.read_text("utf-8").splitlines()[:80]
        )
        path = self.scratch / "long.jsonl"
        path.write_text(json.dumps({"text": text * (16 * length // len(text) + 1)}) + "\n")
        outcome = self.budwood(
            path, 2, "--batch-size", 1, "--max-length", length, "--checkpointing", model=model
        )
        assert all(record["tokens"] == length for record in outcome.records)
        show(f"peak GB, {length:,} tokens, {model.partition('/')[2]}", f"{outcome.peak_gb:.2f}", "below 2.5")
        show("tokens/s", f"{outcome.speed:.0f}")

    def ranks(self) -> None:
        """Two MPI ranks of one thread, against one process of one thread."""
        steps = 2 if self.quick else 20
        # Neighbours in a file may share long prefixes, which one process computes once and two ranks twice.
        for order, flag in (("shuffled", "--shuffle"), ("file order", "--no-shuffle")):
            pairs = [
                [self.budwood(self.train, steps, flag, threads=1, ranks=ranks) for ranks in (1, 2)]
                for _ in range(self.repeats)
            ]
            gap = max(abs(a - b) for a, b in zip(pairs[0][0].losses, pairs[0][1].losses, strict=True))
            show(f"{order}: largest gap between {steps} losses", f"{gap:.1e}", "1e-4 or less")
            speed_up = statistics.median(two.speed / one.speed for one, two in pairs)
            show(f"{order}: speed over one rank's", f"{speed_up:.2f}x", "1.7x or more")

    def large(self) -> None:
        """A file that is far larger than the memory that it may take."""
        rows = self.train.read_bytes().rstrip() + b"\n"
        path = self.scratch / "large.jsonl"
        with path.open("wb") as file:
            file.writelines(itertools.repeat(rows, (10**7 if self.quick else 10**9) // len(rows) + 1))
        small = self.budwood(self.train, 2)
        large = self.budwood(path, 2)
        show(
            f"extra peak GB for a file of {path.stat().st_size / 1e9:.2f} GB",
            f"{large.peak_gb - small.peak_gb:.2f}",
        )
        show(
            "seconds to check it",
            f"{large.wall_seconds - large.seconds - small.wall_seconds + small.seconds:.0f}",
        )


def mpiexec() -> str:
    found = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    return found or sys.exit("there is no mpiexec; run: pip install mpi4py mpich")


def main() -> None:
    parts = ("recipe", "fast", "agreement", "long", "ranks", "large")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        default=HERE.parent / "examples" / "garden",
        help="a folder with train, valid and test.jsonl of prompts and completions (default: the demo's)",
    )
    parser.add_argument(
        "--parts", nargs="+", choices=parts, default=["recipe", "fast", "long", "ranks", "large"]
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--repeats", type=int, default=1, help="alternate the sides so often, and take medians"
    )
    parser.add_argument("--quick", action="store_true", help="a few steps each, to see that it all runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options, Path(scratch))
        for part in options.parts:
            print(f"{part}:", flush=True)
            getattr(bench, part)()


if __name__ == "__main__":
    main()
