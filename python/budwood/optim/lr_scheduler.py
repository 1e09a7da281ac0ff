"""Learning-rate schedules. Call a scheduler's `step` after the optimiser's."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat

from budwood import exports
from budwood.checks import real_number, refusal
from budwood.errors import InvalidArgumentError, StateError
from budwood.optim.optimizer import Optimizer

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]


def _positive(name: str, steps: int) -> int:
    if steps < 1:
        raise InvalidArgumentError(f"{name} must be at least 1, got {steps}")
    return steps


class _Scheduler:
    _not_state: tuple[str, ...] = ("optimizer",)
    optimizer: Optimizer
    _last_lr: list[float]

    def _set(self, rates: Iterable[float]) -> None:
        self._last_lr = list(rates)
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=False):
            group["lr"] = rate

    def _current(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def get_last_lr(self) -> list[float]:
        """The rate that this scheduler last gave each group."""
        return list(self._last_lr)

    def state_dict(self) -> dict[str, Any]:
        """The scheduler's settings and progress."""
        return {name: value for name, value in vars(self).items() if name not in self._not_state}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`, and give the optimiser the rates of that moment."""
        vars(self).update(state_dict)
        self._set(self._last_lr)


class LRScheduler(_Scheduler):
    """Sets each group's rate as a function of the step. A subclass defines `rate`, or overrides `get_lr`."""

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self.optimizer = optimizer
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
        self.base_lrs: list[float] = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._scheduled = self.base_lrs if last_epoch < 0 else self._current()
        self.step()

    def rate(self, base: float, step: int) -> float:
        """The rate at a step, for a group that started at `base`."""
        raise NotImplementedError(f"{type(self).__name__} must define rate or get_lr")

    def get_lr(self) -> list[float]:
        """Each group's rate for step `last_epoch`.

        A factor that someone else has applied to a rate stays on it, so that schedulers can be chained.
        """
        before, self._scheduled = (
            self._scheduled,
            [self.rate(base, self.last_epoch) for base in self.base_lrs],
        )
        rates = zip(self._scheduled, before, self._current(), strict=False)
        return [rate * (current / previous) if previous else rate for rate, previous, current in rates]

    def step(self) -> None:
        """Move on by one step."""
        self.last_epoch += 1
        self._set(self.get_lr())

    def _restart(self) -> None:
        self.last_epoch, self._scheduled = -1, self.base_lrs
        self._set(self.base_lrs)
        self.step()


class LambdaLR(LRScheduler):
    """The base rate times a function of the step: one function, or one for each group."""

    _not_state = ("optimizer", "lr_lambdas")

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        groups = len(optimizer.param_groups)
        self.lr_lambdas = list(lr_lambda) if isinstance(lr_lambda, Sequence) else [lr_lambda] * groups
        if len(self.lr_lambdas) != groups:
            raise InvalidArgumentError(f"LambdaLR: got {len(self.lr_lambdas)} functions for {groups} groups")
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Each group's rate for step `last_epoch`."""
        return [
            base * factor(self.last_epoch)
            for base, factor in zip(self.base_lrs, self.lr_lambdas, strict=True)
        ]


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size = _positive("step_size", step_size)
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def rate(self, base: float, step: int) -> float:
        """The rate at a step."""
        return base * self.gamma ** (step // self.step_size)


class ExponentialLR(StepLR):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, 1, gamma, last_epoch)


class MultiStepLR(LRScheduler):
    """Multiplies the rate by `gamma` at each milestone."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones = sorted(milestones)
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def rate(self, base: float, step: int) -> float:
        """The rate at a step."""
        return base * self.gamma ** bisect.bisect_right(self.milestones, step)


class ConstantLR(LRScheduler):
    """Holds the rate at `factor` of its base for `total_iters` steps."""

    def __init__(
        self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1
    ) -> None:
        self.factor = factor
        self.total_iters = total_iters
        super().__init__(optimizer, last_epoch)

    def rate(self, base: float, step: int) -> float:
        """The rate at a step."""
        return base * self.factor if step < self.total_iters else base


class LinearLR(LRScheduler):
    """Moves the rate in a straight line between two factors of its base, over `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.start_factor = start_factor
        self.end_factor = end_factor
        self.total_iters = _positive("total_iters", total_iters)
        super().__init__(optimizer, last_epoch)

    def rate(self, base: float, step: int) -> float:
        """The rate at a step."""
        progress = min(step / self.total_iters, 1)
        return base * (self.start_factor + (self.end_factor - self.start_factor) * progress)


class CosineAnnealingLR(LRScheduler):
    """Lowers the rate to `eta_min` along half a cosine wave of `T_max` steps."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.T_max = _positive("T_max", T_max)
        self.eta_min = eta_min
        super().__init__(optimizer, last_epoch)

    def rate(self, base: float, step: int) -> float:
        """The rate at a step."""
        return self.eta_min + (base - self.eta_min) * (1 + math.cos(math.pi * step / self.T_max)) / 2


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
            total_steps = _positive("epochs", epochs) * _positive("steps_per_epoch", steps_per_epoch)
        if anneal_strategy not in ("cos", "linear"):
            raise refusal("anneal_strategy", "'cos' or 'linear'", anneal_strategy)
        if cycle_momentum and not optimizer.defaults.keys() & {"momentum", "betas"}:
            raise InvalidArgumentError("this optimiser has no momentum or betas; pass cycle_momentum=False")
        self.total_steps = _positive("total_steps", total_steps)
        self.anneal_strategy = anneal_strategy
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
                values = value if isinstance(value, Sequence) else [value] * len(groups)
                if len(values) != len(groups):
                    raise InvalidArgumentError(f"got {len(values)} values of {name} for {len(groups)} groups")
                for group, each in zip(groups, values, strict=True):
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


class SequentialLR(_Scheduler):
    """Hands over from one scheduler to the next at each milestone, as from a warm-up to a decay."""

    _not_state = ("optimizer", "_schedulers")

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        if len(schedulers) != len(milestones) + 1:
            raise InvalidArgumentError(
                f"{len(schedulers)} schedulers need one milestone fewer, got {list(milestones)}"
            )
        self.optimizer = optimizer
        self._schedulers = list(schedulers)
        self.milestones = list(milestones)
        self.last_epoch = -1
        self.step()

    def step(self) -> None:
        """Move on by one step."""
        self.last_epoch += 1
        active = self._schedulers[bisect.bisect_right(self.milestones, self.last_epoch)]
        if self.last_epoch in (0, *self.milestones):
            active._restart()
        else:
            active.step()
        self._last_lr = active.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        """The progress of this scheduler and of its parts."""
        return {**super().state_dict(), "parts": [part.state_dict() for part in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`."""
        own = dict(state_dict)
        for part, state in zip(self._schedulers, own.pop("parts"), strict=True):
            part.load_state_dict(state)
        super().load_state_dict(own)


class ReduceLROnPlateau(_Scheduler):
    """Multiplies the rate by `factor` when a metric has not improved for more than `patience` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: Literal["min", "max"] = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        *,
        cooldown: int = 0,
        min_lr: float = 0.0,
    ) -> None:
        if mode not in ("min", "max") or not 0 <= factor < 1:
            raise InvalidArgumentError(
                f"mode must be 'min' or 'max' and factor below 1, got {mode!r} and {factor}"
            )
        self.optimizer = optimizer
        self.mode = mode
        self.factor = factor
        self.patience = patience
        self.threshold = threshold
        self.cooldown = cooldown
        self.min_lr = min_lr
        self.best = math.inf if mode == "min" else -math.inf
        self.num_bad_epochs = self.cooldown_counter = 0
        self._last_lr = self._current()

    def step(self, metrics: SupportsFloat) -> None:
        """Take the metric's latest value. An improvement must exceed `threshold`, relative to the best."""
        value = float(metrics)
        if (
            value < self.best * (1 - self.threshold)
            if self.mode == "min"
            else value > self.best * (1 + self.threshold)
        ):
            self.best, self.num_bad_epochs = value, 0
        else:
            self.num_bad_epochs += 1
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        rates = self._current()
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            rates = [min(rate, max(rate * self.factor, self.min_lr)) for rate in rates]
        self._set(rates)


if not TYPE_CHECKING:
    __getattr__ = exports.refusing(__name__)
