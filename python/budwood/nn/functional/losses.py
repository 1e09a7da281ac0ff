"""Loss functions. `reduction` is "mean", "sum" or "none"."""

import warnings
from typing import Any, Literal, TypeAlias, get_args

from budwood import _core
from budwood.checks import one_of
from budwood.errors import DTypeError, InvalidArgumentError, ShapeError
from budwood.nn.functional.activations import logsigmoid
from budwood.tensors import Tensor, where
from budwood.tensors.arguments import broadcast_shape
from budwood.tensors.autograd import Function

Reduction: TypeAlias = Literal["mean", "sum", "none"]


def _reduced(losses: Tensor, reduction: str, total_weight: Tensor | None = None) -> Tensor:
    if one_of("reduction", reduction, get_args(Reduction)) == "mean":
        return losses.mean() if total_weight is None else losses.sum() / total_weight
    return losses.sum() if reduction == "sum" else losses


def _difference(name: str, input: Tensor, target: Tensor) -> Tensor:
    if input.shape != target.shape:
        shape = broadcast_shape(name, (input.shape, target.shape))
        warnings.warn(
            f"{name}: shapes {input.shape} and {target.shape} differ, and broadcast to {shape}", stacklevel=3
        )
    return input - target


def _check_same_shape(name: str, input: Tensor, target: Tensor) -> None:
    if input.shape != target.shape:
        raise ShapeError(f"{name}: the input has shape {input.shape} and the target {target.shape}")


def mse_loss(input: Tensor, target: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """The squared difference."""
    if reduction == "mean" and input.shape == target.shape and input.dtype is target.dtype:
        return _core.mse_loss(input, target)
    return _reduced(_difference("mse_loss", input, target).square(), reduction)


def l1_loss(input: Tensor, target: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """The absolute difference."""
    return _reduced(_difference("l1_loss", input, target).abs(), reduction)


def smooth_l1_loss(
    input: Tensor, target: Tensor, *, reduction: Reduction = "mean", beta: float = 1.0
) -> Tensor:
    """The absolute difference, rounded into a parabola below `beta`."""
    distance = _difference("smooth_l1_loss", input, target).abs()
    if beta > 0:
        distance = where(distance < beta, distance.square() * (0.5 / beta), distance - 0.5 * beta)
    return _reduced(distance, reduction)


def huber_loss(input: Tensor, target: Tensor, *, reduction: Reduction = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared difference up to `delta`, and linear beyond."""
    return smooth_l1_loss(input, target, reduction=reduction, beta=delta) * delta


def _rows(name: str, input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Scores [rows, classes] and their classes [rows], from PyTorch's [batch, classes, ...] or [classes]."""
    if target.dtype.is_floating_point:
        raise DTypeError(
            f"{name}: for an input of shape {input.shape}, a target of {target.shape} must hold integers"
        )
    scores = input.movedim(1, -1) if input.ndim > 2 else input
    if not input.shape or scores.shape[:-1] != target.shape:
        raise ShapeError(
            f"{name}: an input of shape {input.shape} does not fit a target of shape {target.shape}; "
            "the classes belong in dimension 1"
        )
    return scores.reshape(target.numel(), scores.shape[-1]), target.flatten()


def _check_class_weights(name: str, weight: Tensor | None, scores: Tensor) -> None:
    if weight is not None and weight.shape != scores.shape[-1:]:
        raise ShapeError(f"{name}: weights of shape {weight.shape} do not fit {scores.shape[-1]} classes")


def _row_weights(classes: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    counted = classes != ignore_index
    if weight is None:
        return counted.float()
    return weight.index_select(0, where(counted, classes, 0)) * counted


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """Minus the log-probability that `input` gives each target class."""
    scores, classes = _rows("nll_loss", input, target)
    _check_class_weights("nll_loss", weight, scores)
    ignored = classes == ignore_index
    chosen = scores.gather(1, where(ignored, 0, classes).unsqueeze(1)).squeeze(1)
    weights = _row_weights(classes, weight, ignore_index)
    return _reduced((where(ignored, 0.0, -chosen) * weights).reshape(target.shape), reduction, weights.sum())


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of logits [batch, classes, ...] with class indices, or with probabilities."""
    shape = input.shape
    if (
        reduction == "mean"
        and weight is None
        and not label_smoothing
        and len(shape) == 2
        and target.shape == shape[:1]
    ):
        return _core.cross_entropy(input, target, ignore_index, True)
    if not 0 <= label_smoothing <= 1:
        raise InvalidArgumentError(f"label_smoothing must lie between 0 and 1, got {label_smoothing}")

    if target.shape == shape and target.dtype.is_floating_point:
        scores, wanted = (x.movedim(min(1, x.ndim - 1), -1) for x in (input, target))
        _check_class_weights("cross_entropy", weight, scores)
        wanted = wanted * (1 - label_smoothing) + label_smoothing / max(scores.shape[-1], 1)
        return _reduced(
            -(scores.log_softmax(-1) * (wanted if weight is None else wanted * weight)).sum(-1), reduction
        )

    scores, classes = _rows("cross_entropy", input, target)
    _check_class_weights("cross_entropy", weight, scores)
    weights = _row_weights(classes, weight, ignore_index)
    losses = _core.cross_entropy(scores, classes, ignore_index, False) * weights
    if label_smoothing:
        spread = scores.log_softmax(-1) * (-1.0 if weight is None else -weight)
        losses = losses.lerp(where(classes == ignore_index, 0.0, spread.mean(-1)), label_smoothing)
    return _reduced(losses.reshape(target.shape), reduction, weights.sum())


class _BinaryCrossEntropy(Function):
    """Written by hand so that probabilities of exactly 0 and 1 have finite losses and gradients."""

    @staticmethod
    def forward(ctx: Any, p: Tensor, target: Tensor) -> Tensor:
        log_p, log_q = p.log().clamp(min=-100), (-p).log1p().clamp(min=-100)
        ctx.save_for_backward(p, target, log_q - log_p)
        return (target - 1) * log_q - target * log_p

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        p, target, log_odds_against = ctx.saved_tensors
        return gradient * (p - target) / (p * (1 - p)).clamp(min=1e-12), gradient * log_odds_against


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: Reduction = "mean"
) -> Tensor:
    """The cross-entropy of probabilities. Each logarithm is held above -100."""
    _check_same_shape("binary_cross_entropy", input, target)
    if not ((input >= 0) & (input <= 1)).all():
        raise InvalidArgumentError(
            "binary_cross_entropy: the input must lie in [0, 1]; for logits, use the _with_logits form"
        )
    losses = _BinaryCrossEntropy.apply(input, target.to(input.dtype))
    return _reduced(losses if weight is None else losses * weight, reduction)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: Reduction = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """The cross-entropy of sigmoid(input), computed stably. `pos_weight` scales the positive term."""
    _check_same_shape("binary_cross_entropy_with_logits", input, target)
    target = target.to(input.dtype)
    positive = target if pos_weight is None else target * pos_weight
    losses = (target - 1) * logsigmoid(-input) - positive * logsigmoid(input)
    return _reduced(losses if weight is None else losses * weight, reduction)


def kl_div(
    input: Tensor,
    target: Tensor,
    *,
    reduction: Reduction | Literal["batchmean"] = "mean",
    log_target: bool = False,
) -> Tensor:
    """target * (log(target) - input), for log-probabilities `input`. "batchmean" is the true divergence."""
    if log_target:
        losses = target.exp() * (target - input)
    else:
        losses = target * (where(target == 0, 1.0, target).log() - input)
    return losses.sum() / input.size(0) if reduction == "batchmean" else _reduced(losses, reduction)
