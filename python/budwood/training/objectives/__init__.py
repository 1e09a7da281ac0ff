"""What a run optimises. An objective turns rows into sequences, and the model's outputs into a loss.

To add one, subclass `Objective` in a file of its own, and list it here.
"""

from collections.abc import Callable
from typing import Any

from budwood.training.objectives.base import Loss, Objective
from budwood.training.objectives.classify import Classification
from budwood.training.objectives.distill import distillation
from budwood.training.objectives.dpo import PreferenceOptimization
from budwood.training.objectives.embed import Embedding
from budwood.training.objectives.grpo import GroupRelativePolicyOptimization
from budwood.training.objectives.sft import SupervisedTuning

OBJECTIVES: dict[str, Callable[..., Objective[Any]]] = {
    "sft": SupervisedTuning,
    "dpo": PreferenceOptimization,
    "grpo": GroupRelativePolicyOptimization,
    "distill": distillation,
    "classify": Classification,
    "embed": Embedding,
}

__all__ = ["OBJECTIVES", "Loss", "Objective"]
