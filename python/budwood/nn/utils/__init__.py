"""Helpers that PyTorch keeps in `nn.utils`."""

from budwood import exports
from budwood.nn.utils import rnn
from budwood.optim.gradients import clip_grad_norm_, clip_grad_value_

__all__ = ["clip_grad_norm_", "clip_grad_value_", "rnn"]


exports.publish(globals())
