"""The report as one page. The template escapes all that it is given, and the page may run no script."""

import math
from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple

import jinja2
import numpy as np

from budwood.lora.algebra.changes import Array
from budwood.lora.report import summary
from budwood.lora.report.findings import Findings, Measured
from budwood.lora.text import number
from budwood.terminal import printable
from budwood.wording import counted, file_size

# The plotting area of a chart, in the units of its view box.
_WIDTH, _HEIGHT = 400, 200
_MOST_POINTS = 48
_MOST_CURVES = 300
_MOST_COLUMNS = 32
_DECADES = 3
_SHADES = 10


class _Cell(NamedTuple):
    text: str
    shade: int
    tip: str


class _Chart(NamedTuple):
    title: str
    caption: str
    curves: list[tuple[str, str]]  # a module's name and its points
    median: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def render(report: Findings) -> str:
    """An adapter's page."""
    path, ranks = report.adapter.path, report.rank_distribution
    return render_page(
        "report.html",
        report=report,
        title=path.parent.resolve().name if report.adapter.config else path.name,
        family=summary.family_name(report),
        headline=[
            ("Modules", f"{len(report.modules):,}"),
            ("Rank", " to ".join(dict.fromkeys(map(str, (min(ranks), max(ranks))))) if ranks else "-"),
            ("Parameters", f"{report.parameters:,}"),
            ("Norm of the change", number(report.norm)),
            ("Size", file_size(report.size)),
        ],
        summary=summary,
        factors_only=any(m.best_spectrum and not m.spectrum for m in report.modules),
        heat_maps=_heat_maps(report.modules),
        charts=_charts(report.modules),
        modules=[(summary.module_row(measured), _sparkline(measured)) for measured in report.modules],
    )


def render_page(template: str, **values: Any) -> str:
    """One of the templates, filled in."""
    folder = resources.files("budwood.lora.report") / "templates"
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (folder / name).read_text(encoding="utf-8")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    # Marks that reorder text, and halves of surrogate pairs, are spelt out here as in a terminal.
    return printable(environment.get_template(template).render(**values), multiline=True)


def _heat_maps(modules: Sequence[Measured]) -> list[dict[str, Any]]:
    """A grid of blocks by layers for each part of the model, on one scale of colour."""
    parts: dict[str, list[Measured]] = {}
    for block in summary.by_block(modules).values():
        parts.setdefault(block[0].module.target.component, []).extend(block)
    grids = {}
    for component, members in parts.items():
        layers = summary.by_layer(members)
        columns = (
            [*layers] if len(layers) <= _MOST_COLUMNS else [*list(layers)[: _MOST_COLUMNS - 1], "(others)"]
        )
        grid: dict[str, dict[str, list[Measured]]] = {}
        for measured in members:
            block_name, layer = summary.block_and_layer(measured)
            row = grid.setdefault(
                block_name.removeprefix(f"{component}."), {column: [] for column in columns}
            )
            row[layer if layer in row else "(others)"].append(measured)
        grids[component] = (columns, grid)

    cells = [cell for _, grid in grids.values() for row in grid.values() for cell in row.values() if cell]
    peak = max(map(_typical_norm, cells), default=0)
    total = summary.group_norm(modules)
    if not peak:
        return []
    maps = []
    for component, (columns, grid) in grids.items():
        shares = {
            block: (math.hypot(*map(summary.group_norm, row.values())) / total) ** 2
            for block, row in grid.items()
        }
        largest = max(shares.values()) or 1
        rows = [
            {
                "block": block,
                "cells": [_cell(members, peak) if members else None for members in row.values()],
                "share": f"{shares[block]:.1%}",
                "bar": round(100 * shares[block] / largest),
            }
            for block, row in grid.items()
        ]
        maps.append({"component": component, "columns": columns, "rows": rows, "peak": number(peak, 3)})
    return maps


def _typical_norm(modules: list[Measured]) -> float:
    """The root mean square, so that a block does not look stronger for having more modules."""
    return summary.group_norm(modules) / math.sqrt(len(modules))


def _cell(modules: list[Measured], peak: float) -> _Cell:
    norm = _typical_norm(modules)
    name = modules[0].module.name if len(modules) == 1 else counted(len(modules), "module")
    stable, most, nearly_all = summary.group_ranks(modules)
    tip = (
        f"{name}\nnorm {number(norm)}, stable rank {stable}\n90% of the energy in {most}, 99% in {nearly_all}"
    )
    decimals = max(2 - math.floor(math.log10(peak)), 0)
    return _Cell(
        f"{norm:.{decimals}f}" if decimals <= 4 else number(norm, 2),
        min(int(_SHADES * norm / peak), _SHADES - 1),
        tip,
    )


def _charts(modules: Sequence[Measured]) -> list[_Chart]:
    spectra = [(m.module.name, s.values) for m in modules if (s := m.best_spectrum) and s.norm]
    if not spectra:
        return []
    longest = max(len(values) for _, values in spectra)
    indices = (
        np.unique(np.geomspace(1, longest, 2 * _MOST_POINTS).round().astype(int))
        if longest > _MOST_POINTS
        else np.arange(1, longest + 1)
    )
    xs = _WIDTH * (indices - 1) / max(longest - 1, 1)
    step = 2 ** max(math.ceil(math.log2(longest / 8)), 0)
    x_ticks = [
        (_WIDTH * (i - 1) / max(longest - 1, 1), str(i)) for i in sorted({1, *range(step, longest + 1, step)})
    ]

    def chart(title: str, caption: str, heights: list[Array], y_ticks: list[tuple[float, str]]) -> _Chart:
        """`heights` are from 0 to 1, and a short spectrum stays at its last."""
        sampled = np.array([height[np.minimum(indices, len(height)) - 1] for height in heights])
        every = math.ceil(len(spectra) / _MOST_CURVES)
        curves = [
            (name, _points(xs, row))
            for (name, _), row in zip(spectra[::every], sampled[::every], strict=True)
        ]
        ticks = [(_HEIGHT * (1 - height), label) for height, label in y_ticks]
        return _Chart(title, caption, curves, _points(xs, np.median(sampled, axis=0)), x_ticks, ticks)

    floor = 10.0**-_DECADES
    return [
        chart(
            "Singular values",
            "Each over its module's largest. A steep fall means that a lower rank would do.",
            [1 + np.log10(np.append(v / v[0], 0).clip(min=floor)) / _DECADES for _, v in spectra],
            [(1 - i / _DECADES, f"{10.0**-i:g}") for i in range(_DECADES + 1)],
        ),
        chart(
            "Energy kept at each rank",
            "The share of the squared norm that a resize to that rank keeps.",
            [np.cumsum(v**2) / np.sum(v**2) for _, v in spectra],
            [(share, f"{share:.0%}") for share in (0, 0.25, 0.5, 0.75, 0.9, 1)],
        ),
    ]


def _sparkline(measured: Measured) -> tuple[str, str] | None:
    """A module's spectrum as points, and its first values as text."""
    spectrum = measured.best_spectrum
    if not spectrum or not spectrum.norm:
        return None
    values = spectrum.values
    picks = np.linspace(0, len(values) - 1, min(max(len(values), 2), 16)).round().astype(int)
    tip = ", ".join(number(value, 3) for value in values[:16]) + ", ..." * (len(values) > 16)
    return _points(np.linspace(0, _WIDTH, len(picks)), values[picks] / values[0]), tip


def _points(xs: Array, heights: Array) -> str:
    return " ".join(f"{x:.0f},{_HEIGHT * (1 - height):.1f}" for x, height in zip(xs, heights, strict=True))
