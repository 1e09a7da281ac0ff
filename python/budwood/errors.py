"""Budwood's exceptions. Each derives from `BudwoodError` and from the built-in that fits it."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from budwood.terminal import printable

__all__ = [
    "AutogradError",
    "BudwoodError",
    "DTypeError",
    "DownloadError",
    "FormatError",
    "InvalidArgumentError",
    "MissingExtraError",
    "NotFoundError",
    "OutOfMemoryError",
    "OutOfRangeError",
    "OverwriteError",
    "QueueFullError",
    "RewardError",
    "ShapeError",
    "StateError",
    "UnsupportedError",
    "WriteError",
]


class BudwoodError(Exception):
    """The base of every error that Budwood raises on purpose."""

    def __str__(self) -> str:
        return printable(super().__str__())  # one line, whatever the names in it hold


class InvalidArgumentError(BudwoodError, ValueError):
    """An argument or setting has a value that cannot work."""


class ShapeError(InvalidArgumentError, RuntimeError):
    """Shapes do not fit an operation. Also a `RuntimeError`, which is what PyTorch raises."""


class DTypeError(BudwoodError, TypeError):
    """An element type, or an argument's type, does not fit an operation."""


class OutOfRangeError(InvalidArgumentError, IndexError):
    """An index, axis or token id lies outside its range."""


class StateError(BudwoodError, RuntimeError):
    """Work cannot go on from the state that it has reached."""


class AutogradError(StateError):
    """A gradient cannot be computed correctly."""


class RewardError(StateError):
    """A reward function raised an exception, or gave something other than finite numbers."""


class QueueFullError(StateError):
    """A scheduler's queue has no room for another request."""


class OutOfMemoryError(BudwoodError, MemoryError):
    """A buffer or a KV cache page cannot be allocated."""


class FormatError(BudwoodError, ValueError):
    """A file is damaged, or is not what it should be."""


class UnsupportedError(BudwoodError, ValueError):
    """The input is valid, but asks for something that Budwood does not do."""


class NotFoundError(BudwoodError, FileNotFoundError):
    """A file, folder or model does not exist."""


class OverwriteError(BudwoodError, FileExistsError):
    """Writing would destroy an input or an earlier result."""


class WriteError(BudwoodError, OSError):
    """A file could not be written."""


class DownloadError(BudwoodError, ConnectionError):
    """A model could not be fetched from the hub."""


class MissingExtraError(BudwoodError, ImportError):
    """A feature needs an optional dependency that is not installed."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs the `{extra}` extra ({error}); in Budwood's source folder, run: "
            f'pip install ".[{extra}]"'
        ) from error


@contextmanager
def explain_memory(work: str, hint: str) -> Iterator[None]:
    """If memory runs out in the block, say during what `work`, and what would help."""
    try:
        yield
    except MemoryError as error:
        raise OutOfMemoryError(
            f"out of memory while {work} ({str(error) or 'size unknown'}); {hint}"
        ) from error
