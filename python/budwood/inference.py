"""Running a model over many batches, and where the time went. Each thread has its own metrics."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from budwood.tensors import as_tensor, no_grad

__all__ = ["Phase", "PhaseMetrics", "get_phase_metrics", "predict_batches", "reset_phase_metrics", "since"]


@dataclass(frozen=True)
class Phase:
    """The time spent in one phase, and how often it ran."""

    seconds: float = 0.0
    calls: int = 0

    def __add__(self, other: Phase) -> Phase:
        return Phase(self.seconds + other.seconds, self.calls + other.calls)

    def __sub__(self, other: Phase) -> Phase:
        return Phase(self.seconds - other.seconds, self.calls - other.calls)


@dataclass(frozen=True)
class PhaseMetrics:
    """A snapshot of what `predict_batches` has done on one thread. The first three phases count batches."""

    data_loading: Phase = field(default_factory=Phase)  # waiting for the loader
    graph_setup: Phase = field(default_factory=Phase)  # setting the modes and unpacking the inputs
    forward: Phase = field(default_factory=Phase)
    device_transfer: Phase = field(default_factory=Phase)  # always zero: there is only the CPU
    total: Phase = field(default_factory=Phase)  # whole calls of `predict_batches`
    batches: int = 0
    samples: int = 0

    def since(self, earlier: PhaseMetrics) -> PhaseMetrics:
        """What happened between an earlier snapshot and this one."""
        return PhaseMetrics(**{name: value - getattr(earlier, name) for name, value in vars(self).items()})

    def __add__(self, other: PhaseMetrics) -> PhaseMetrics:
        return PhaseMetrics(**{name: value + getattr(other, name) for name, value in vars(self).items()})


class _Thread(threading.local):
    metrics = PhaseMetrics()


_thread = _Thread()


def get_phase_metrics() -> PhaseMetrics:
    """This thread's totals so far."""
    return _thread.metrics


def reset_phase_metrics() -> None:
    """Set this thread's totals to zero."""
    _thread.metrics = PhaseMetrics()


def since(earlier: PhaseMetrics) -> PhaseMetrics:
    """What this thread has done since a snapshot from `get_phase_metrics`."""
    return _thread.metrics.since(earlier)


class _Model(Protocol):
    training: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def eval(self) -> object: ...
    def modules(self) -> Iterator[_Model]: ...


class _PhaseTimer:
    """Charges the time since the previous lap to a phase."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("data_loading", "graph_setup", "forward"), 0.0)
        self.calls = dict.fromkeys(self.seconds, 0)
        self._started = self._last = perf_counter()

    def lap(self, phase: str, calls: int = 1) -> None:
        before, self._last = self._last, perf_counter()
        self.seconds[phase] += self._last - before
        self.calls[phase] += calls

    def metrics(self, batches: int, samples: int) -> PhaseMetrics:
        phases = {phase: Phase(seconds, self.calls[phase]) for phase, seconds in self.seconds.items()}
        return PhaseMetrics(
            **phases, total=Phase(perf_counter() - self._started, 1), batches=batches, samples=samples
        )


def _arguments(batch: Any) -> tuple[list[Any], dict[str, Any]]:
    def converted(value: Any) -> Any:
        return as_tensor(value) if isinstance(value, np.ndarray) else value

    if isinstance(batch, Mapping):
        return [], {name: converted(value) for name, value in batch.items()}
    return [converted(batch[0] if isinstance(batch, (tuple, list)) else batch)], {}


@contextmanager
def evaluating(model: _Model) -> Iterator[None]:
    """Evaluation mode without gradients. Afterwards each module is in the mode that it was in."""
    in_training = [module for module in model.modules() if module.training]
    try:
        model.eval()
        with no_grad():
            yield
    finally:
        for module in in_training:
            module.training = True


def predict_batches(model: _Model, loader: Iterable[Any]) -> list[Any]:
    """The model's output for each batch, in evaluation mode and without gradients; the modes are restored.

    A batch is the input itself, a tuple or list that starts with it, or a dict of keyword arguments.
    """
    timer = _PhaseTimer()
    outputs: list[Any] = []
    samples = 0
    try:
        with evaluating(model):
            timer.lap("graph_setup", calls=0)
            for batch in loader:
                timer.lap("data_loading")
                args, kwargs = _arguments(batch)
                rows = next((len(x) for x in (*args, *kwargs.values()) if getattr(x, "shape", None)), 1)
                timer.lap("graph_setup")
                outputs.append(model(*args, **kwargs))
                samples += rows
                timer.lap("forward")
            timer.lap("data_loading", calls=0)
    finally:
        _thread.metrics += timer.metrics(len(outputs), samples)
    return outputs
