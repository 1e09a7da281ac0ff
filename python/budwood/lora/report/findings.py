"""What the analysis of an adapter finds, and its JSON form."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from budwood.lora.adapter import Adapter, Problem
from budwood.lora.algebra.measures import Spectrum, Statistics, significant
from budwood.lora.algebra.module import Module
from budwood.lora.report.training_record import TrainingRecord, Trigger
from budwood.lora.targets.family import Family

SCHEMA_VERSION = 1

_NO_SPECTRUM = dict.fromkeys(("norm", "stable_rank", "rank_90", "rank_99", "singular_values"))


class Measured(NamedTuple):
    """A module's figures.

    `spectrum` is that of its weight change, if that could be worked out. Without the base, DoRA has only
    `factor_spectrum`, that of its factors' product. `base_norm` is the norm of the weight that it changes.
    """

    module: Module
    spectrum: Spectrum | None = None
    factor_spectrum: Spectrum | None = None
    base_norm: float | None = None

    @property
    def best_spectrum(self) -> Spectrum | None:
        """The change's spectrum, or failing that the factors'."""
        return self.spectrum or self.factor_spectrum

    @property
    def norm(self) -> float | None:
        """The change's Frobenius norm."""
        return self.spectrum.norm if self.spectrum else None

    @property
    def relative_norm(self) -> float | None:
        """The change's norm over the weight's."""
        return self.spectrum.norm / self.base_norm if self.spectrum and self.base_norm else None

    def to_dict(self) -> dict[str, Any]:
        """As plain JSON values."""
        module = self.module
        return {
            "name": module.name,
            "kind": module.kind,
            "shape": None if module.shape is None else list(module.shape),
            "rank": module.rank,
            "alpha": module.alpha,
            "scale": module.scale,
            "scale_source": module.scale_source,
            "parameters": module.parameters,
            **(self.spectrum.to_dict() if self.spectrum else _NO_SPECTRUM),
            "relative_norm": significant(self.relative_norm),
            "factor_product": self.factor_spectrum and self.factor_spectrum.to_dict(),
        }


class Recommendation(NamedTuple):
    """Advice that cites its figure. A rule of thumb is custom; anything else follows from arithmetic."""

    topic: str
    message: str
    rule_of_thumb: bool = False

    def __str__(self) -> str:
        return f"Rule of thumb: {self.message}" if self.rule_of_thumb else self.message


@dataclass(frozen=True, repr=False)
class Findings:
    """All that is known of an adapter."""

    adapter: Adapter
    size: int
    hashes: Mapping[str, str | None]
    family: Family
    training: TrainingRecord
    trigger_words: Sequence[Trigger]
    modules: Sequence[Measured]
    tensors: Mapping[str, Statistics]
    problems: Sequence[Problem]
    recommendations: Sequence[Recommendation] = ()

    @property
    def parameters(self) -> int:
        """The number of trained values; alphas are not among them."""
        return self.adapter.parameters

    @property
    def norm(self) -> float | None:
        """The root of the modules' summed squared norms, over those that have one. NaN anywhere voids it."""
        norms = [measured.spectrum.norm for measured in self.modules if measured.spectrum]
        is_finite = all(statistics.is_finite for statistics in self.tensors.values())
        return math.hypot(*norms) if norms and is_finite else None

    @property
    def rank_distribution(self) -> dict[int, int]:
        """How many modules have each rank."""
        return dict(sorted(Counter(m.module.rank for m in self.modules if m.module.rank).items()))

    @property
    def kinds(self) -> dict[str, int]:
        """How many modules are of each kind, commonest first."""
        return dict(Counter(measured.module.kind for measured in self.modules).most_common())

    def to_dict(self) -> dict[str, Any]:
        """As plain JSON values, with None for a figure that does not exist; there is never a NaN."""
        adapter = self.adapter
        return {
            "schema_version": SCHEMA_VERSION,
            "path": str(adapter.path),
            "bytes": self.size,
            "container": adapter.container,
            "convention": adapter.convention,
            "hashes": dict(self.hashes),
            "family": self.family.name,
            "family_candidates": list(self.family.candidates),
            "family_evidence": list(self.family.evidence),
            "parameters": self.parameters,
            "norm": significant(self.norm),
            "modules_measured": sum(measured.spectrum is not None for measured in self.modules),
            "kinds": self.kinds,
            "rank_distribution": {str(rank): count for rank, count in self.rank_distribution.items()},
            "problems": [problem.to_dict() for problem in self.problems],
            "recommendations": [
                {**advice._asdict(), "message": str(advice)} for advice in self.recommendations
            ],
            "training": asdict(self.training),
            "trigger_words": [trigger._asdict() for trigger in self.trigger_words],
            "metadata": dict(sorted(adapter.metadata.items())),
            "config": _finite_json(adapter.config),
            "unrecognised_keys": list(adapter.unrecognised),
            "modules": [measured.to_dict() for measured in self.modules],
            "tensors": [
                {
                    "name": key,
                    "shape": list(adapter.tensors[key].shape),
                    "dtype": adapter.tensors[key].dtype,
                    **{
                        k: significant(v) if isinstance(v, float) else v for k, v in figures._asdict().items()
                    },
                }
                for key, figures in self.tensors.items()
            ],
        }


def _finite_json(value: Any) -> Any:
    """Python reads NaN and Infinity in a config, but they are not JSON."""
    if isinstance(value, Mapping):
        return {key: _finite_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
