"""DPO and GRPO on TRL. objectives.py runs this in a process of its own, with a JSON job as its argument.

Gradient checkpointing and bf16, which TRL turns on, are off: both are slower on a CPU without bf16 units.
"""

import json
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.records: list[dict[str, float]] = []
        self._began = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.records.append({"seconds": time.perf_counter() - self._began})


def final_number(completions: list[Any], answer: list[int], **_: Any) -> list[float]:
    found = [re.findall(r"\d+", completion[0]["content"])[-1:] for completion in completions]
    return [float(last == [str(right)]) for last, right in zip(found, answer, strict=True)]


def read(path: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def make_trainer(job: dict[str, Any], scratch: str, clock: Clock) -> Any:
    rows = [row for row in read(job["data"]) if "chosen" not in row or row["chosen"] != row["rejected"]]
    settings = {"output_dir": scratch, "max_steps": job["steps"], "use_cpu": True}
    settings |= {"bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "report_to": "none"}
    arguments = {
        "model": transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32),
        "train_dataset": datasets.Dataset.from_list(rows),
        "peft_config": peft.LoraConfig(
            r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
        "callbacks": [clock],
    }
    if job["objective"] == "dpo":
        settings |= {"learning_rate": 2e-4}
        settings |= {"per_device_train_batch_size": 4, "train_sampling_strategy": "sequential"}
        valid = job["valid"] and datasets.Dataset.from_list(read(job["valid"]))
        return trl.DPOTrainer(args=trl.DPOConfig(**settings), eval_dataset=valid, **arguments)
    # All 32 samples are generated together, and differentiated 8 at a time, which needs far less memory.
    settings |= {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4}
    settings |= {"max_completion_length": job["max_tokens"], "learning_rate": 5e-4, "shuffle_dataset": False}
    return trl.GRPOTrainer(args=trl.GRPOConfig(**settings), reward_funcs=final_number, **arguments)


def main() -> None:
    job, clock = json.loads(sys.argv[1]), Clock()
    torch.set_num_threads(job["threads"])
    with tempfile.TemporaryDirectory() as scratch:
        trainer = make_trainer(job, scratch, clock)
        trainer.train()
        valid = trainer.evaluate() if job["valid"] else None
    print("\n" + json.dumps({"records": clock.records, "valid": valid}))


if __name__ == "__main__":
    main()
