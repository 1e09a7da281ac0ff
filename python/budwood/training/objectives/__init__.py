"""What a run optimises. An objective turns rows into sequences, and the model's outputs into a loss.

To add one, subclass `Objective` in a file of its own, and list it here.
"""

from typing import Any

from budwood.training.objectives.base import Loss, Objective
from budwood.training.objectives.sft import SupervisedTuning

OBJECTIVES: dict[str, type[Objective[Any]]] = {"sft": SupervisedTuning}

__all__ = ["OBJECTIVES", "Loss", "Objective"]
