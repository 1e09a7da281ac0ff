"""Lowering the rate when a metric stalls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, SupportsFloat

from budwood.checks import one_of, refusal
from budwood.optim.lr_scheduler.base import Scheduler, per_group
from budwood.optim.optimizer import Optimizer


@dataclass(eq=False)
class ReduceLROnPlateau(Scheduler):
    """Multiplies the rate by `factor` when a metric has not improved for more than `patience` steps.

    `min_lr` is one number, or one for each group. A cut of no more than `eps` is not made.
    """

    optimizer: Optimizer
    mode: Literal["min", "max"] = "min"
    factor: float = 0.1
    patience: int = 10
    threshold: float = 1e-4
    threshold_mode: Literal["rel", "abs"] = "rel"
    cooldown: int = 0
    min_lr: float | Sequence[float] = 0.0
    eps: float = 1e-8

    def __post_init__(self) -> None:
        one_of("mode", self.mode, ("min", "max"))
        one_of("threshold_mode", self.threshold_mode, ("rel", "abs"))
        per_group("min_lr", self.min_lr, self.optimizer)
        if not 0 <= self.factor < 1:
            raise refusal("factor", "at least 0 and below 1", self.factor)
        self.best = math.inf if self.mode == "min" else -math.inf
        self.num_bad_epochs = self.cooldown_counter = 0
        self._last_lr = self._current()

    def step(self, metrics: SupportsFloat) -> None:
        """Take the metric's latest value. To count, an improvement must exceed `threshold`."""
        value, margin = float(metrics), -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        if value < bar if self.mode == "min" else value > bar:
            self.best, self.num_bad_epochs = value, 0
        else:
            self.num_bad_epochs += 1
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        rates = self._current()
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            rates = list(map(self._reduced, rates, per_group("min_lr", self.min_lr, self.optimizer)))
        self._set(rates)

    def _reduced(self, rate: float, least: float) -> float:
        lower = max(rate * self.factor, least)
        return lower if rate - lower > self.eps else rate
