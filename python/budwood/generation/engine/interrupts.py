"""Keeping Ctrl-C out of the middle of a step, where it would leave other requests half updated."""

# `signal` converts each handler to an enum and back, which would be a sixth of a step's Python.
import _signal as signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


class DeferredInterrupt:
    """Holds back Ctrl-C until the block ends. A second Ctrl-C goes through, in case the block is stuck."""

    _active = False  # only the main thread writes this

    def __init__(self) -> None:
        self._handler: Callable[[int, FrameType | None], Any] | None = None
        self._pending = False

    def __enter__(self) -> None:
        if not DeferredInterrupt._active and threading.get_ident() == threading.main_thread().ident:
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler):
                self._handler = handler
                signal.signal(signal.SIGINT, self._hold)
                DeferredInterrupt._active = True

    def __exit__(self, *_: object) -> None:
        if self._handler:
            DeferredInterrupt._active = False
            signal.signal(signal.SIGINT, self._handler)
            if self._pending:
                self._handler(signal.SIGINT, None)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        self._pending = not self._pending
        if self._handler and not self._pending:
            self._handler(number, frame)
