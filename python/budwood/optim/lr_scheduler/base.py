"""What schedulers share, and running one after another."""

import bisect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from budwood.checks import refusal
from budwood.errors import InvalidArgumentError
from budwood.optim.optimizer import Optimizer


def step_count(name: str, steps: int) -> int:
    """A length of at least one step. As in PyTorch, it need not be whole."""
    if steps < 1:
        raise refusal(name, "at least 1", steps)
    return steps


def per_group(name: str, value: Any, optimizer: Optimizer) -> list[Any]:
    """A setting for each parameter group, given once for all or for each."""
    groups = len(optimizer.param_groups)
    values = list(value) if isinstance(value, Sequence) else [value] * groups
    if len(values) != groups:
        raise InvalidArgumentError(f"got {len(values)} values of {name} for {groups} groups")
    return values


class Scheduler:
    """Writes rates into an optimiser's groups. Its attributes are its state."""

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


class LRScheduler(Scheduler):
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


class SequentialLR(Scheduler):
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
