"""Recording a model's step once and replaying it, or saying why that cannot be done."""

import linecache
import logging
import re
import sys
from collections.abc import Callable
from pathlib import Path

from budwood import _core, nn
from budwood.nn.module import revision
from budwood.tensors import Tensor

_log = logging.getLogger("budwood")


class RecordedStep:
    """A model's recorded pass. Threads may race to record it: each gets a right answer, and one stays.

    Attributes:
        obstacle: What kept the latest pass from being replayed, or None.
    """

    def __init__(self) -> None:
        self._current: tuple[int, _core.Recording | None] | None = None
        self.obstacle: str | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # a copy of the model has other weights, and records anew

    def run(self, model: nn.Module, batch: nn.Batch, cache: nn.KVCache) -> Tensor:
        """model.forward(batch, cache)."""
        forward: Callable[[nn.Batch, nn.KVCache], Tensor] = model.forward
        # A recording holds weights by reference, so it sees a change in place, but not a replacement.
        now, current = revision(), self._current
        if current is not None and current[0] == now:
            return forward(batch, cache) if current[1] is None else current[1].replay(batch, cache)
        recording = _core.Recording(lambda: forward(batch, cache), _calling_operation)
        hooked = (
            f"a hook on {path or 'the model'}" for path, module in model.named_modules() if module._hooks
        )
        self.obstacle = obstacle = next(hooked, recording.obstacle or None)
        if obstacle:
            _log.debug(
                "%s runs call by call, since a replay cannot repeat %s", type(model).__name__, obstacle
            )
        self._current = now, None if obstacle else recording
        return recording.take_result()


def _calling_operation() -> str:
    """The operation that is returning a tensor, and the line of the model that called it."""
    frame, name = sys._getframe(1), ""
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("budwood.tensors"):
        frame, name = frame.f_back, frame.f_code.co_name
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    name = name or next(iter(re.findall(r"_core\.(\w+)\(", line)), line or "an operation")
    return f"`{name}` in {Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"
