"""Fine-tuning and evaluation.

`data` makes batches of rows, an objective in `objectives` makes a loss of them, `loop` takes the steps, and
`artifacts` writes what is kept. `finetuning`, `evaluation` and `preview` put these together.
"""

from budwood.training.config import FinetuneConfig
from budwood.training.data.config import DataConfig
from budwood.training.evaluation import Evaluation, evaluate
from budwood.training.finetuning import FinetuneResult, finetune
from budwood.training.preview import DataPreview, preview_data

__all__ = [
    "DataConfig",
    "DataPreview",
    "Evaluation",
    "FinetuneConfig",
    "FinetuneResult",
    "evaluate",
    "finetune",
    "preview_data",
]
