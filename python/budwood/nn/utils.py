"""Helpers that PyTorch keeps in `nn.utils`."""

from budwood.optim.gradients import clip_grad_norm_, clip_grad_value_

__all__ = ["clip_grad_norm_", "clip_grad_value_"]
