"""A run's losses as a picture."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from budwood.errors import import_extra
from budwood.io.atomic import atomic_file
from budwood.training.artifacts.metrics import Record


def will_plot(choice: bool | None) -> bool:
    """Settle before training whether there is to be a plot; one that is asked for needs the extra."""
    installed = importlib.util.find_spec("matplotlib") is not None
    if choice and not installed:
        import_extra("matplotlib", "plot")
    return installed if choice is None else choice


def plot_losses(records: Sequence[Record], path: Path, initial_loss: float | None = None) -> None:
    """Draw each step's loss, its running mean and the validation losses, as a PNG file."""
    figure = import_extra("matplotlib.figure", "plot").Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    steps, losses = _series(records, "loss")
    window = len(steps) // 25 + 1
    axes.plot(steps, losses, color="C0", alpha=0.3 if window > 1 else 1, label="training")
    if window > 1:
        means = np.convolve(losses, np.ones(window) / window, "valid")
        axes.plot(steps[window // 2 :][: len(means)], means, color="C0", label=f"mean of {window} steps")
    steps, losses = _series(records, "valid_loss")
    if steps:
        least, best = min(zip(losses, steps, strict=True))
        axes.plot(
            best, least, "*", color="C3", markersize=14, zorder=3, label=f"best: {least:.4f} at step {best}"
        )
    if initial_loss is not None:
        steps, losses = [0, *steps], [initial_loss, *losses]
    if steps:
        axes.plot(steps, losses, "o-", color="C1", label="validation")
    axes.set(xlabel="step", ylabel="loss")
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend()
    with atomic_file(path) as file:
        figure.savefig(file, format="png", dpi=120)


def _series(records: Sequence[Record], name: str) -> tuple[list[int], list[float]]:
    present = [record for record in records if record.get(name) is not None]
    return [record["step"] for record in present], [record[name] for record in present]
