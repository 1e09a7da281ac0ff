"""`diff`: how alike two adapters' weight changes are, module by module."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from budwood.io.paths import StrPath
from budwood.lora.adapter import Adapter
from budwood.lora.algebra.changes import Change, Dense
from budwood.lora.algebra.module import Module
from budwood.lora.formats.reading import load
from budwood.lora.text import fields, number, table
from budwood.lora.tools.merging import aligned
from budwood.progress import ProgressCallback, tracked
from budwood.wording import counted, some


class Pair(NamedTuple):
    """Two changes to one layer: their norms, their inner product, and the norm of their difference."""

    name: str
    norm_a: float
    norm_b: float
    inner: float
    distance: float

    def figures(self) -> dict[str, Any]:
        """As plain JSON values."""
        return {name: getattr(self, name) for name in ("similarity", "norm_a", "norm_b", "distance")}

    @property
    def similarity(self) -> float | None:
        """The cosine of the angle between them, unless one is zero."""
        product = self.norm_a * self.norm_b
        return min(max(self.inner / product, -1.0), 1.0) if product else None


@dataclass(frozen=True)
class Comparison:
    """Two adapters, compared by what they do to the weights and not by their factors."""

    a: Path
    b: Path
    modules: Sequence[Pair]
    only_in_a: Sequence[str]
    only_in_b: Sequence[str]
    misshapen: Sequence[str]
    whole: Pair  # all modules as one vector; a module that one adapter lacks is zero there
    notes: Sequence[str] = ()

    @property
    def similarity(self) -> float | None:
        """The cosine between the two adapters' whole changes."""
        return self.whole.similarity

    def __str__(self) -> str:
        pairs = [
            ("A", f"{self.a} (norm {number(self.whole.norm_a)})"),
            ("B", f"{self.b} (norm {number(self.whole.norm_b)})"),
            ("Similarity", f"{_cosine(self.whole)} (1: the same direction, 0: unrelated, -1: opposite)"),
            ("Distance", number(self.whole.distance)),
            ("Shared", counted(len(self.modules), "module")),
        ]
        for label, names in (
            ("Only in A", self.only_in_a),
            ("Only in B", self.only_in_b),
            ("Shapes differ", self.misshapen),
        ):
            pairs += [(label, f"{len(names)}: {some(names)}")] if names else []
        lines = fields(pairs + [("Note", note) for note in self.notes])
        if self.modules:
            rows = [
                (p.name, _cosine(p), number(p.norm_a), number(p.norm_b), number(p.distance))
                for p in self.modules
            ]
            lines = [*table(("Module", "Similarity", "Norm A", "Norm B", "Distance"), rows), "", *lines]
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        """As plain JSON values."""
        return {
            "a": str(self.a),
            "b": str(self.b),
            **self.whole.figures(),
            "modules": [{"name": pair.name, **pair.figures()} for pair in self.modules],
            "only_in_a": list(self.only_in_a),
            "only_in_b": list(self.only_in_b),
            "misshapen": list(self.misshapen),
            "notes": list(self.notes),
        }


def diff(
    a: Adapter | StrPath,
    b: Adapter | StrPath,
    *,
    base: StrPath | None = None,
    progress: ProgressCallback | None = None,
) -> Comparison:
    """Compare two adapters of any conventions and kinds. DoRA and replaced weights need `base`."""
    adapters = [load(a, base=base), load(b, base=base)]
    notes = []
    for adapter in adapters:
        adapter.require_usable("compare")
        notes += [f"{adapter.path.name}: {problem}" for problem in adapter.problems]
    if any(module.changes_bias for adapter in adapters for module in adapter.modules.values()):
        notes.append("changes of bias are not compared")
    first, second = (
        {module.target.flat: module for module in modules if module.shape is not None}
        for modules in aligned(adapters, base, "compare")
    )
    shared, unshared, misshapen = [], [], []
    for key in tracked(first | second, "Comparing", progress):
        ours, theirs = first.get(key), second.get(key)
        name = (first.get(key) or second[key]).name
        (change_a, norm_a), (change_b, norm_b) = _measured(ours), _measured(theirs)
        if ours and theirs and ours.fits(theirs.shape or ()):
            shared.append(Pair(name, norm_a, norm_b, change_a.inner(change_b), change_a.distance(change_b)))
        else:
            unshared.append(Pair(name, norm_a, norm_b, 0.0, math.hypot(norm_a, norm_b)))
            misshapen += [name] if ours and theirs else []
    pairs = shared + unshared
    whole = Pair(
        "",
        math.hypot(*(pair.norm_a for pair in pairs)),
        math.hypot(*(pair.norm_b for pair in pairs)),
        math.fsum(pair.inner for pair in pairs),
        math.hypot(*(pair.distance for pair in pairs)),
    )
    only_a = [module.name for key, module in first.items() if key not in second]
    only_b = [module.name for key, module in second.items() if key not in first]
    return Comparison(adapters[0].path, adapters[1].path, shared, only_a, only_b, misshapen, whole, notes)


def _measured(module: Module | None) -> tuple[Change, float]:
    change = module.change() if module else Dense(np.zeros((0, 0), np.float32))
    return change, module.checked_norm(change) if module else 0.0


def _cosine(pair: Pair) -> str:
    return "-" if pair.similarity is None else f"{pair.similarity:.4f}"
