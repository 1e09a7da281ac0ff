"""`budwood.autograd.checkpoint`, under PyTorch's path."""

from budwood.tensors.autograd import checkpoint

__all__ = ["checkpoint"]
