"""Rows and settings for the objectives that follow supervised tuning."""

from support import rewards
from support.training_runs import QUIET, make_rows


def make_pairs(count, seed=0):
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": row["completion"].lower() + "?"}
        for row in make_rows(count, seed)
    ]


def objective_case(name, teacher):
    """Training rows, validation rows and settings."""
    sampling = {"max_tokens": 5}
    own = {
        "dpo": {"objective": "dpo", "sft_weight": 0.5},
        "grpo": {"objective": "grpo", "reward": f"{rewards.__file__}:even_share", "num_generations": 4}
        | sampling,
        "distill": {"objective": "distill", "teacher": str(teacher)} | sampling,
        "distill on data": {"objective": "distill", "teacher": str(teacher), "on_policy": False, "beta": 0.0},
    }[name]
    make = make_pairs if name == "dpo" else make_rows
    return make(10), make(3, seed=1), QUIET | {"lr": 0.01} | own


CASES = ["dpo", "grpo", "distill", "distill on data"]
