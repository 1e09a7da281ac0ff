"""The lifetime of a loader's worker threads: through an epoch, a fork, and the interpreter's exit."""

import atexit
import os
from collections.abc import Callable, Iterator
from typing import Any

from budwood import _core
from budwood.errors import StateError

_running: set[_core.Prefetcher] = set()


@atexit.register
def _stop_workers() -> None:
    """Workers must not ask for the GIL once the interpreter has begun to shut down."""
    for prefetcher in list(_running):
        prefetcher.close()


# A forked child has none of the threads, so it must neither wait for them nor stop them.
_inherited: set[_core.Prefetcher] = set()


def _disown_workers() -> None:
    _inherited.update(_running)
    _running.clear()


os.register_at_fork(after_in_child=_disown_workers)


def prefetched(fetch: Callable[[int], Any], count: int, workers: int, depth: int) -> Iterator[Any]:
    """`fetch(0)` to `fetch(count - 1)` in order, computed at most `depth` ahead."""
    prefetcher = _core.Prefetcher(fetch, count, workers, depth)
    _running.add(prefetcher)
    try:
        for _ in range(count):
            if prefetcher in _inherited:
                raise StateError("a loader's workers do not survive a fork; iterate it afresh in the child")
            try:
                yield next(prefetcher)
            except StopIteration:  # closed at exit
                return
    finally:
        if prefetcher not in _inherited:
            prefetcher.close()
            _running.discard(prefetcher)
