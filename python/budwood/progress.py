"""Progress on stderr: bars on a terminal, and occasional lines in a log."""

import collections
import datetime
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from budwood.terminal import printable

if TYPE_CHECKING:
    import rich.progress

# What the public functions take as `progress`. It is called with a stage's name, its count and its total.
ProgressCallback: TypeAlias = Callable[[str, int, int], None]

_LOG_SECONDS = 10
_REDRAW_SECONDS = 0.1
_RECENT_UPDATES = 20  # behind the speed and the time left

_T = TypeVar("_T")


@contextmanager
def show_progress(shown: bool = True, *, delay: float = 0) -> Iterator["ProgressDisplay"]:
    """A display for the length of the block. Work that ends within `delay` seconds shows nothing."""
    with ExitStack() as stack:
        yield ProgressDisplay(stack, shown, delay)


def tracked(items: Collection[_T], stage: str, progress: ProgressCallback | None) -> Iterator[_T]:
    """The items, with a report before the first and after each."""
    if progress:
        progress(stage, 0, len(items))
    for done, item in enumerate(items, 1):
        yield item
        if progress:
            progress(stage, done, len(items))


class _Stage:
    """The recent history of one count."""

    def __init__(self) -> None:
        self.recent: collections.deque[tuple[float, int, int]] = collections.deque(maxlen=_RECENT_UPDATES)
        self.tokens = 0
        self.visible = False
        self.bar: rich.progress.TaskID | None = None

    def status(self, total: int, figures: Mapping[str, float | None]) -> str:
        (start, first, first_tokens), (now, done, _) = self.recent[0], self.recent[-1]
        parts = [f"{name} {value:.4f}" for name, value in figures.items() if value is not None]
        if done > first and now > start:
            if self.tokens:
                parts.append(f"{(self.tokens - first_tokens) / (now - start):,.0f} tokens/s")
            left = round((total - done) * (now - start) / (done - first))
            parts.append(f"{datetime.timedelta(seconds=left)} left")
        return "  ".join(parts)


class ProgressDisplay:
    """A `ProgressCallback` that tells the user. Stages may nest, and one that ends can begin again."""

    def __init__(self, stack: ExitStack, shown: bool, delay: float) -> None:
        self._stack = stack
        self._shown = shown
        self._due = time.monotonic() + delay
        self._stages: dict[str, _Stage] = {}
        self._bars: rich.progress.Progress | None = None

    def say(self, message: str) -> None:
        """Print a line that stays."""
        if self._shown:
            print(printable(message), file=sys.stderr, flush=True)

    def __call__(self, name: str, done: int, total: int, *, tokens: int = 0, **figures: float | None) -> None:
        """Report a stage's count, reached through `tokens` more tokens. Its first report starts its clock."""
        if not self._shown or not total:
            return
        now, stage = time.monotonic(), self._stages.setdefault(name, _Stage())
        stage.tokens += tokens
        stage.recent.append((now, done, stage.tokens))
        ended = done >= total
        if ended:
            del self._stages[name]
        if now < self._due and not (ended and stage.visible):
            return
        stage.visible = True
        count, status = printable(f"{name} {done}/{total}"), stage.status(total, figures)
        if not sys.stderr.isatty():
            self.say(f"{count}  {status}".rstrip())
            self._due = now + _LOG_SECONDS
            return
        bars = self._bars = self._bars or self._stack.enter_context(_make_bars())
        if stage.bar is None:
            stage.bar = bars.add_task(count, status=status)
        nested = ended and bool(self._stages)
        bars.update(
            stage.bar, description=count, completed=done, total=total, status=status, visible=not nested
        )
        bars.refresh()
        self._due = now + _REDRAW_SECONDS


def _make_bars() -> "rich.progress.Progress":
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(24),
        progress.TextColumn("{task.fields[status]}", markup=False),
        console=console.Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
    )
