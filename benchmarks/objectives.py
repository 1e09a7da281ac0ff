"""DPO, GRPO and distillation on SmolLM2-135M: what they learn, and their speed and memory beside TRL's.

Every run is a process of its own, with LoRA of rank 8 and alpha 16 on every linear layer but the head.
"""

import argparse
import itertools
import json
import random
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from finetune import HERE, LARGE, SMALL, Outcome, run, show

SAMPLE_TOKENS = 12
HELD_OUT = 16


def write_questions(folder: Path, counts: dict[str, int]) -> Path:
    """Sums of a two-digit number and a digit. No question occurs twice."""
    terms = list(itertools.product(range(10, 100), range(2, 10)))
    random.Random(0).shuffle(terms)
    lines = (
        json.dumps({"prompt": [{"role": "user", "content": f"What is {a} plus {b}?"}], "answer": a + b})
        + "\n"
        for a, b in terms
    )
    folder.mkdir(exist_ok=True)
    for split, count in counts.items():
        (folder / f"{split}.jsonl").write_text("".join(next(lines) for _ in range(count)))
    return folder


def step_seconds(outcome: Outcome) -> float:
    """The mean, without the first step."""
    return statistics.fmean(record["seconds"] for record in outcome.records[1:])


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options = options
        self.scratch = scratch
        self.out = scratch / "out"
        self.questions = write_questions(scratch / "questions", {"train": 520, "test": 200})

    def budwood(self, data: Path, *flags: object) -> Outcome:
        _, peak, seconds = run(
            *(sys.executable, "-m", "budwood", "finetune", "--model", SMALL, "--data", data, "--no-plot"),
            *("--out", self.out, "--overwrite", "--threads", self.options.threads, *flags),
        )
        records = [json.loads(line) for line in (self.out / "metrics.jsonl").read_text().splitlines()]
        return Outcome(records, peak, seconds)

    def evaluate(self, model: object, data: Path, *flags: object) -> Any:
        command = ("-m", "budwood", "eval", "--model", model, "--data", data, "--json", *flags)
        return json.loads(run(sys.executable, *command, "--threads", self.options.threads)[0])

    def peer(self, objective: str, data: Path, steps: int, valid: Path | None = None) -> tuple[Outcome, Any]:
        job = {"objective": objective, "model": SMALL, "data": str(data), "valid": valid and str(valid)}
        job |= {"steps": steps, "threads": self.options.threads, "max_tokens": SAMPLE_TOKENS}
        output, peak, seconds = run(sys.executable, HERE / "objectives_peer.py", json.dumps(job))
        result = json.loads(output.splitlines()[-1])
        return Outcome(result["records"], peak, seconds), result["valid"]

    def compare(self, ours: Outcome, theirs: Outcome, speed: str, memory: str = "") -> None:
        show("seconds a step: Budwood, TRL", f"{step_seconds(ours):.2f}, {step_seconds(theirs):.2f}")
        show("speed over TRL's", f"{step_seconds(theirs) / step_seconds(ours):.2f}x", speed)
        show("peak GB: Budwood, TRL", f"{ours.peak_gb:.2f}, {theirs.peak_gb:.2f}")
        show("memory over TRL's", f"{ours.peak_gb / theirs.peak_gb:.2f}x", memory)

    def dpo_speed(self) -> None:
        """The same first pairs on both sides."""
        train, steps = self.options.preferences / "train.jsonl", self.options.steps or 9
        ours = self.budwood(train, "--objective", "dpo", "--steps", steps, "--no-shuffle")
        self.compare(ours, self.peer("dpo", train, steps)[0], "3x or more", "0.33x or less")

    def dpo(self) -> None:
        """Sixty steps, in file order on both sides. A pair of equal replies counts as wrong."""
        train, valid = (self.options.preferences / f"{split}.jsonl" for split in ("train", "valid"))
        steps = self.options.steps or 60
        self.budwood(train, "--objective", "dpo", "--steps", steps, "--no-shuffle")
        ours = self.evaluate(self.out, valid, "--objective", "dpo")
        accuracy = ours["reward_accuracy"] * ours["rows"] / (ours["rows"] + ours["skipped"])
        show("Budwood: validation loss, reward accuracy", f"{ours['loss']:.3f}, {accuracy:.2f}")
        _, theirs = self.peer("dpo", train, steps, valid)
        show("TRL: the same", f"{theirs['eval_loss']:.3f}, {theirs['eval_rewards/accuracies']:.2f}")

    def grpo_speed(self) -> None:
        """Steps of four prompts and eight samples each."""
        train, steps = self.questions / "train.jsonl", self.options.steps or 5
        ours = self.budwood(train, *self.grpo_flags(), "--steps", steps, "--no-shuffle")
        self.compare(ours, self.peer("grpo", train, steps)[0], "5x or more")

    def grpo(self) -> None:
        """The first steps of the default recipe, judged by greedy answers to unseen questions."""
        test, steps = self.questions / "test.jsonl", self.options.steps or 20
        outcome = self.budwood(self.questions / "train.jsonl", *self.grpo_flags(), "--stop-after", steps)
        result = self.evaluate(self.out, test, *self.grpo_flags(), "--compare-base")
        show("solved before", f"{result['base']['reward']:.1%}", "10% to 40%")
        show("solved after", f"{result['reward']:.1%}", "80% or more")
        show("minutes of training", f"{outcome.wall_seconds / 60:.1f}", "15 or less")
        gap = max(record.get("sampling/sampling_logp_difference/max", 0) for record in outcome.records)
        show("largest gap between sampler and trainer", f"{gap:g}", "0")

    def grpo_flags(self) -> tuple[object, ...]:
        return "--objective", "grpo", "--reward", "final_number", "--max-tokens", SAMPLE_TOKENS

    def distill(self) -> None:
        """KL to the teacher on held-out rows' replies, after equally many steps of each objective."""
        lines = self.options.gsm8k.read_bytes().splitlines(keepends=True)
        train, held = self.scratch / "train.jsonl", self.scratch / "held.jsonl"
        train.write_bytes(b"".join(lines[:-HELD_OUT]))
        held.write_bytes(b"".join(lines[-HELD_OUT:]))
        columns = ("--prompt-column", "question", "--completion-column", "answer")
        teacher = ("--objective", "distill", "--teacher", LARGE)
        forward = (*teacher, "--no-on-policy", "--beta", 0)
        show("before training", f"{self.evaluate(SMALL, held, *columns, *forward)['loss']:.4f}")
        for name, flags in (("supervised", ()), ("distilled on the same replies", forward)):
            self.budwood(train, *columns, *flags, "--steps", self.options.steps or 10)
            show(name, f"{self.evaluate(self.out, held, *columns, *forward)['loss']:.4f}")


def main() -> None:
    parts = ("dpo", "dpo_speed", "grpo", "grpo_speed", "distill")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=["grpo", "grpo_speed"])
    parser.add_argument("--preferences", type=Path, help="for dpo: a folder with train and valid.jsonl")
    parser.add_argument("--gsm8k", type=Path, help="for distill: JSONL with question and answer")
    parser.add_argument("--steps", type=int, help="in place of each part's own number; 2 at least")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    for prefix, name in (("dpo", "preferences"), ("distill", "gsm8k")):
        if any(part.startswith(prefix) for part in options.parts) and not getattr(options, name):
            parser.error(f"{prefix} needs --{name}")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options, Path(scratch))
        for part in options.parts:
            print(f"{part}:", flush=True)
            getattr(bench, part)()


if __name__ == "__main__":
    main()
