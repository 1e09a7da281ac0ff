"""A run's losses as a picture."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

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


def plot_losses(
    records: Sequence[Record], path: Path, initial_loss: float | None = None, metric: str | None = None
) -> None:
    """Draw each step's loss, its running mean and the validation losses, as a PNG file.

    `metric` gets a second panel.
    """
    panels = 2 if metric else 1
    figure = import_extra("matplotlib.figure", "plot").Figure(
        figsize=(8, 2 + 2.5 * panels), layout="constrained"
    )
    axes, *below = figure.subplots(panels, sharex=True, squeeze=False)[:, 0]
    _draw_training(axes, records, "loss")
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
    if min(losses + _series(records, "loss")[1], default=0) >= 0:
        axes.set_ylim(bottom=0)
    if metric:
        _draw_training(below[0], records, metric)
        if (valid := _series(records, f"valid_{metric}"))[0]:
            below[0].plot(*valid, "o-", color="C1", label="validation")
    for panel in figure.axes:
        panel.grid(alpha=0.3)
        panel.legend()
    figure.axes[-1].set(xlabel="step")
    with atomic_file(path) as file:
        figure.savefig(file, format="png", dpi=120)


def _draw_training(axes: Any, records: Sequence[Record], name: str) -> None:
    steps, values = _series(records, name)
    window = len(steps) // 25 + 1
    axes.plot(steps, values, color="C0", alpha=0.3 if window > 1 else 1, label="training")
    if window > 1:
        means = np.convolve(values, np.ones(window) / window, "valid")
        axes.plot(steps[window // 2 :][: len(means)], means, color="C0", label=f"mean of {window} steps")
    axes.set(ylabel=name.replace("_", " "))


def _series(records: Sequence[Record], name: str) -> tuple[list[int], list[float]]:
    present = [record for record in records if record.get(name) is not None]
    return [record["step"] for record in present], [record[name] for record in present]
