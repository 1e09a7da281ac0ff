"""Optimisers, gradient clipping and learning-rate schedules, with PyTorch's names and defaults."""

from budwood import exports
from budwood.optim import lr_scheduler as lr_scheduler
from budwood.optim.algorithms import (
    SGD as SGD,
    Adam as Adam,
    AdamW as AdamW,
    Muon as Muon,
    RMSprop as RMSprop,
)
from budwood.optim.gradients import clip_grad_norm_ as clip_grad_norm_, clip_grad_value_ as clip_grad_value_
from budwood.optim.optimizer import Optimizer as Optimizer

exports.publish(globals(), modules=("lr_scheduler",))
