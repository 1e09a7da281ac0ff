"""Fine-tuning and evaluation."""

from budwood.training.config import DataConfig, FinetuneConfig
from budwood.training.data.preview import DataPreview, preview_data
from budwood.training.evaluation import Evaluation, evaluate
from budwood.training.finetuning import FinetuneResult, finetune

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
