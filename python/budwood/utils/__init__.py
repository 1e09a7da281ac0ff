"""PyTorch's paths to `budwood.data` and to `budwood.autograd.checkpoint`."""

from typing import TYPE_CHECKING

from budwood import exports
from budwood.utils import checkpoint, data

__all__ = ["checkpoint", "data"]


if not TYPE_CHECKING:
    __getattr__ = exports.refusing(__name__)
