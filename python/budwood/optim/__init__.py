"""Optimisers, gradient clipping and learning-rate schedules, with PyTorch's names and defaults."""

from budwood.optim import lr_scheduler
from budwood.optim.algorithms import SGD, Adam, AdamW
from budwood.optim.gradients import clip_grad_norm_, clip_grad_value_
from budwood.optim.optimizer import Optimizer

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "clip_grad_norm_", "clip_grad_value_", "lr_scheduler"]
