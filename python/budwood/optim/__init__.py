"""Optimisers, gradient clipping and learning-rate schedules, with PyTorch's names and defaults."""

from typing import TYPE_CHECKING

from budwood import exports
from budwood.optim import lr_scheduler
from budwood.optim.algorithms import SGD, Adam, AdamW, Muon, RMSprop
from budwood.optim.gradients import clip_grad_norm_, clip_grad_value_
from budwood.optim.optimizer import Optimizer

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Muon",
    "Optimizer",
    "RMSprop",
    "clip_grad_norm_",
    "clip_grad_value_",
    "lr_scheduler",
]


if not TYPE_CHECKING:
    __getattr__ = exports.refusing(__name__)
