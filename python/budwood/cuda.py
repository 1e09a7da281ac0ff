"""Enough of `torch.cuda` for a program to find that there is no GPU, and to go on with the CPU."""

from budwood import exports

__all__ = ["device_count", "is_available", "manual_seed", "manual_seed_all"]


def is_available() -> bool:
    """Never."""
    return False


def device_count() -> int:
    """Zero."""
    return 0


def manual_seed(seed: int) -> None:
    """Nothing, as in PyTorch without a GPU."""


manual_seed_all = manual_seed


exports.publish(globals())
