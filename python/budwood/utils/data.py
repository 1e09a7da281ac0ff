"""`budwood.data`, under PyTorch's path."""

from typing import TYPE_CHECKING

from budwood import exports
from budwood.data import *  # noqa: F403
from budwood.data import __all__ as __all__

if not TYPE_CHECKING:
    __getattr__ = exports.refusing(__name__)
