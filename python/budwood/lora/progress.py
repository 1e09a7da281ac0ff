"""Telling a caller how far long work has come."""

from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

# Called with what is being done, the steps finished and the steps in all.
Progress = Callable[[str, int, int], None]

_T = TypeVar("_T")


def tracked(items: Collection[_T], stage: str, progress: Progress | None) -> Iterator[_T]:
    """The items, with a report before the first and after each."""
    if progress:
        progress(stage, 0, len(items))
    for done, item in enumerate(items, 1):
        yield item
        if progress:
            progress(stage, done, len(items))
