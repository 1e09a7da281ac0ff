"""How many threads the kernels use."""

from collections.abc import Iterator
from contextlib import contextmanager

from budwood import _core
from budwood.checks import whole_number


def _checked(count: int) -> int:
    return whole_number("the number of threads", count, 1, 2**31 - 1)


def get_num_threads() -> int:
    """The size of the compute pool, which includes the calling thread."""
    return _core.get_num_threads()


def set_num_threads(count: int) -> None:
    """Resize the compute pool. Results do not depend on its size."""
    _core.set_num_threads(_checked(count))


@contextmanager
def thread_limit(count: int | None) -> Iterator[None]:
    """Let this thread's kernels use at most `count` threads. None leaves the limit as it is."""
    if count is None:
        yield
        return
    previous = _core.set_thread_limit(_checked(count))
    try:
        yield
    finally:
        _core.set_thread_limit(previous)
