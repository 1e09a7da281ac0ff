"""Progress on stderr: a bar on a terminal, and occasional lines in a log."""

import collections
import datetime
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from budwood.terminal import printable

if TYPE_CHECKING:
    import rich.progress

_LOG_SECONDS = 10
_RECENT = 20  # updates behind the speed and the time left


class Progress:
    """Tells the user how work goes, or, when not `shown`, nothing."""

    def __init__(self, shown: bool) -> None:
        self._shown = shown

    def say(self, message: str) -> None:
        """Print a line that stays."""
        if self._shown:
            print(printable(message), file=sys.stderr, flush=True)

    @contextmanager
    def task(self, unit: str, total: int, done: int = 0, *, logged: bool = True) -> Iterator["Task"]:
        """Count `unit`s up to `total`. Unless `logged`, only a terminal shows them."""
        if not (self._shown and sys.stderr.isatty()):
            yield Task(self if logged else Progress(False), None, unit, total, done)
            return
        from rich import console, progress

        columns = (progress.TextColumn("{task.description}"), progress.BarColumn(24))
        status = progress.TextColumn("{task.fields[status]}", markup=False)
        with progress.Progress(
            *columns, status, console=console.Console(stderr=True), auto_refresh=False, redirect_stdout=False
        ) as bar:
            yield Task(self, bar, unit, total, done)


class Task:
    """One count in progress."""

    def __init__(
        self, progress: Progress, bar: "rich.progress.Progress | None", unit: str, total: int, done: int
    ) -> None:
        self._progress = progress
        self._bar = bar
        self._unit = unit
        self._total = total
        self._tokens = 0
        self._recent = collections.deque([(time.monotonic(), done, 0)], _RECENT)
        self._logged_at = -math.inf
        if bar:
            self._id = bar.add_task(self._count(done), total=total, completed=done, status="")

    def update(self, done: int, tokens: int, loss: float | None = None) -> None:
        """Report that the count has reached `done`, by working through `tokens` more tokens."""
        now = time.monotonic()
        self._tokens += tokens
        then, done_then, tokens_then = self._recent[0]
        self._recent.append((now, done, self._tokens))
        seconds = max(now - then, 1e-9)
        left = datetime.timedelta(seconds=round((self._total - done) * seconds / max(done - done_then, 1)))
        status = f"{(self._tokens - tokens_then) / seconds:,.0f} tokens/s  {left} left"
        if loss is not None:
            status = f"loss {loss:.4f}  {status}"
        if self._bar:
            self._bar.update(
                self._id, description=self._count(done), completed=done, status=status, refresh=True
            )
        elif done == self._total or now - self._logged_at >= _LOG_SECONDS:
            self._progress.say(f"{self._count(done)}  {status}")
            self._logged_at = now

    def _count(self, done: int) -> str:
        return f"{self._unit} {done}/{self._total}"
