"""Smith's one-cycle policy, which schedules momentum as well as the rate."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from budwood.checks import one_of, real_number
from budwood.errors import InvalidArgumentError, StateError
from budwood.optim.lr_scheduler.base import LRScheduler, per_group, step_count
from budwood.optim.optimizer import Optimizer


class OneCycleLR(LRScheduler):
    """Raises the rate to `max_lr` and lowers it far below its start, while momentum does the opposite.

    Step it after every batch. `max_lr` and the momenta are one number, or one for each group.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: Literal["cos", "linear"] = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise InvalidArgumentError("OneCycleLR needs total_steps, or epochs and steps_per_epoch")
            total_steps = step_count("epochs", epochs) * step_count("steps_per_epoch", steps_per_epoch)
        if cycle_momentum and not optimizer.defaults.keys() & {"momentum", "betas"}:
            raise InvalidArgumentError("this optimiser has no momentum or betas; pass cycle_momentum=False")
        self.total_steps = step_count("total_steps", total_steps)
        self.anneal_strategy = one_of("anneal_strategy", anneal_strategy, ("cos", "linear"))
        self.cycle_momentum = cycle_momentum
        # Each turning point's step, and the names of the group's rate and momentum there.
        peak = real_number("pct_start", pct_start, 0, 1) * total_steps - 1
        self._turns = [
            (0.0, "initial_lr", "max_momentum"),
            (peak, "max_lr", "base_momentum"),
            *([(2 * peak, "initial_lr", "max_momentum")] if three_phase else []),
            (total_steps - 1.0, "min_lr", "max_momentum"),
        ]
        groups = optimizer.param_groups
        given = {"max_lr": max_lr, "base_momentum": base_momentum, "max_momentum": max_momentum}
        if last_epoch < 0:
            for name, value in given.items():
                for group, each in zip(groups, per_group(name, value, optimizer), strict=True):
                    group[name] = each
            for group in groups:
                group["initial_lr"] = group["max_lr"] / div_factor
                group["min_lr"] = group["initial_lr"] / final_div_factor
        super().__init__(optimizer, last_epoch)

    def _annealed(self, group: Mapping[str, Any]) -> tuple[float, float]:
        """A group's rate and momentum at step `last_epoch`."""
        phases = list(itertools.pairwise(self._turns))
        (first, *starts), (last, *ends) = next((p for p in phases if self.last_epoch <= p[1][0]), phases[-1])
        progress = (self.last_epoch - first) / (last - first) if last != first else 1.0
        if self.anneal_strategy == "cos":
            progress = (1 - math.cos(math.pi * progress)) / 2
        rate, momentum = (
            group[start] * (1 - progress) + group[end] * progress
            for start, end in zip(starts, ends, strict=True)
        )
        return rate, momentum

    def get_lr(self) -> list[float]:
        """Each group's rate for step `last_epoch`."""
        if self.last_epoch > self.total_steps:
            raise StateError(f"OneCycleLR was made for {self.total_steps} steps, and has been given more")
        return [self._annealed(group)[0] for group in self.optimizer.param_groups]

    def _set(self, rates: Iterable[float]) -> None:
        super()._set(rates)
        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            momentum = self._annealed(group)[1]
            group.update(
                {"betas": (momentum, group["betas"][1])} if "betas" in group else {"momentum": momentum}
            )
