"""Ctrl-C and SIGTERM as requests to stop at the next safe point."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class StopRequests:
    """While entered, notes the first signal instead of acting on it. A second Ctrl-C is not held back."""

    def __init__(self) -> None:
        self.received = 0  # the signal's number
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self.received or number


def raise_for(number: int) -> None:
    """End as the signal would have, now that the work is safe."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + number)
