"""`budwood.data`, under PyTorch's path."""

from budwood import exports
from budwood.data import *  # noqa: F403

exports.publish(globals())
