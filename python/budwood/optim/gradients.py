"""Clearing and clipping the gradients of many parameters at once."""

import math
from collections.abc import Iterable

from budwood import _core
from budwood.errors import StateError
from budwood.tensors import Tensor, stack, tensor


def _listed(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def clear_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    """Drop the gradients, or fill them with zeros."""
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif parameter.grad is not None:
            parameter.grad.zero_()


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`, and return the norm they had."""
    clipped = [parameter for parameter in _listed(parameters) if parameter.grad is not None]
    if norm_type == 2 or not clipped:
        norm = _core.grad_norm(clipped)
    else:
        norms = [p.grad.norm(float(norm_type)) for p in clipped if p.grad is not None]
        norm = stack(norms).norm(float(norm_type)).item()
    if error_if_nonfinite and not math.isfinite(norm):
        raise StateError(f"the gradients' norm is {norm}, so they cannot be clipped")
    factor = max_norm / (norm + 1e-6)
    if not factor >= 1:
        _core.scale_grads(clipped, factor)
    return tensor(norm)


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Hold every element of the gradients within ±clip_value."""
    for parameter in _listed(parameters):
        if parameter.grad is not None:
            parameter.grad.clamp_(-clip_value, clip_value)
