"""User-defined operations, checkpointing, and other ways to run the tape."""

from budwood import exports
from budwood.tensors.autograd import Function, FunctionContext, backward, checkpoint, grad

__all__ = ["Function", "FunctionContext", "backward", "checkpoint", "grad"]


exports.publish(globals())
