"""The loss functions as modules."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from budwood.nn import functional
from budwood.nn.functional.losses import Reduction
from budwood.nn.stateless import Stateless, calling
from budwood.tensors import Tensor


@dataclass(eq=False, repr=False)
class _Loss(Stateless):
    reduction: Reduction = field(default="mean", kw_only=True)

    def __post_init__(self) -> None:
        for name, value in self._settings().items():
            if name in ("weight", "pos_weight"):
                self.register_buffer(name, value)

    def forward(self, input: Tensor, target: Tensor) -> Any:  # type: ignore[override]
        """The loss of `input` against `target`."""
        return type(self)._function(input, target, **self._settings())


@calling(functional.mse_loss)
class MSELoss(_Loss):
    """The squared difference."""


@calling(functional.l1_loss)
class L1Loss(_Loss):
    """The absolute difference."""


@calling(functional.smooth_l1_loss)
class SmoothL1Loss(_Loss):
    """The absolute difference, rounded into a parabola below `beta`."""

    _: KW_ONLY
    beta: float = 1.0


@calling(functional.huber_loss)
class HuberLoss(_Loss):
    """Half the squared difference up to `delta`, and linear beyond."""

    _: KW_ONLY
    delta: float = 1.0


@calling(functional.nll_loss)
class NLLLoss(_Loss):
    """Minus the log-probability of each target class."""

    weight: Tensor | None = None
    _: KW_ONLY
    ignore_index: int = -100


@calling(functional.cross_entropy)
class CrossEntropyLoss(_Loss):
    """The cross-entropy of logits with class indices, or with probabilities."""

    weight: Tensor | None = None
    _: KW_ONLY
    ignore_index: int = -100
    label_smoothing: float = 0.0


@calling(functional.binary_cross_entropy)
class BCELoss(_Loss):
    """The binary cross-entropy of probabilities."""

    weight: Tensor | None = None


@calling(functional.binary_cross_entropy_with_logits)
class BCEWithLogitsLoss(_Loss):
    """The binary cross-entropy of logits."""

    weight: Tensor | None = None
    _: KW_ONLY
    pos_weight: Tensor | None = None


@calling(functional.kl_div)
class KLDivLoss(_Loss):
    """target * (log(target) - input). A reduction of "batchmean" gives the true divergence."""

    _: KW_ONLY
    log_target: bool = False
