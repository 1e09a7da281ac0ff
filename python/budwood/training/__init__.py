"""Fine-tuning and evaluation."""

from budwood.training.config import DataConfig, FinetuneConfig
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
