"""PyTorch's paths to `budwood.data` and to `budwood.autograd.checkpoint`."""

from budwood import exports
from budwood.utils import checkpoint, data

__all__ = ["checkpoint", "data"]


exports.publish(globals())
