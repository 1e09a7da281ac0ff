"""User-defined operations, checkpointing, and backward from several roots."""

from budwood.tensors.autograd import Function, FunctionContext, backward, checkpoint

__all__ = ["Function", "FunctionContext", "backward", "checkpoint"]
