"""User-defined operations, checkpointing, and other ways to run the tape."""

from typing import TYPE_CHECKING

from budwood import exports
from budwood.tensors.autograd import Function, FunctionContext, backward, checkpoint, grad

__all__ = ["Function", "FunctionContext", "backward", "checkpoint", "grad"]


if not TYPE_CHECKING:
    __getattr__ = exports.refusing(__name__)
