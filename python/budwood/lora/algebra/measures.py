"""The figures taken of one tensor, and of one weight change."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from budwood.lora.algebra.changes import Array, rank_holding

_CHUNK = 1 << 15  # its f64 copy stays in the second-level cache


class Statistics(NamedTuple):
    """A tensor's figures. The first four are of its finite values, and None if it has none."""

    mean: float | None = None
    std: float | None = None
    min: float | None = None
    max: float | None = None
    nonzero_ratio: float | None = None
    nans: int = 0
    infinities: int = 0

    @classmethod
    def of(cls, array: Array) -> Self:
        """Measure an array. The deviation is the population's, as NumPy's is."""
        values = array.ravel(order="K")
        if not values.size:
            return cls()
        nonzero_ratio, nans, infinities = int(np.count_nonzero(values != 0)) / values.size, 0, 0
        low, high = float(values.min()), float(values.max())
        if not math.isfinite(high - low):
            nans, infinities = int(np.isnan(values).sum()), int(np.isinf(values).sum())
            values = values[np.isfinite(values)]
            if not values.size:
                return cls(None, None, None, None, nonzero_ratio, nans, infinities)
            low, high = float(values.min()), float(values.max())
        # Sums about one of the values, so that a large mean does not cancel a small deviation away.
        origin, total, squares = np.float64(values[0]), 0.0, 0.0
        for start in range(0, values.size, _CHUNK):
            chunk = values[start : start + _CHUNK].astype(np.float64)
            chunk -= origin
            total += float(chunk.sum())
            squares += float(np.einsum("i,i->", chunk, chunk))
        offset = total / values.size
        std = math.sqrt(max(squares / values.size - offset**2, 0))
        return cls(float(origin) + offset, std, low, high, nonzero_ratio, nans, infinities)

    @property
    def is_finite(self) -> bool:
        """Whether there is no NaN and no infinity."""
        return not (self.nans or self.infinities)


@dataclass(frozen=True, slots=True, eq=False)
class Spectrum:
    """A weight change's singular values, largest first. Its energy is the sum of their squares."""

    values: Array

    @property
    def norm(self) -> float:
        """The Frobenius norm."""
        return float(np.linalg.norm(self.values))

    @property
    def stable_rank(self) -> float | None:
        """The energy over that of the first direction: how many directions count."""
        return float(np.square(self.values / self.values[0]).sum()) if self.values[0] else None

    def rank_holding(self, energy: float) -> int:
        """The least rank that holds this share of the energy."""
        return rank_holding(self.values, energy)

    def to_dict(self) -> dict[str, Any]:
        """As plain JSON values, to the digits that f32 factors can vouch for."""
        return {
            "norm": significant(self.norm),
            "stable_rank": significant(self.stable_rank),
            "rank_90": self.rank_holding(0.9),
            "rank_99": self.rank_holding(0.99),
            "singular_values": [significant(value) for value in self.values.tolist()],
        }


class Loss(Protocol):
    """The norm of a change, and of the part of it that an approximation lost."""

    @property
    def norm(self) -> float:
        """The change's."""

    @property
    def lost(self) -> float:
        """The lost part's."""


def relative_error(*parts: Loss) -> float:
    """What was lost of some changes, relative to them all."""
    total = math.hypot(*(part.norm for part in parts))
    return math.hypot(*(part.lost for part in parts)) / total if total else 0.0


def significant(value: float | None) -> float | None:
    """A figure to nine digits, so that the order of a sum does not show in the JSON."""
    return None if value is None else float(f"{value:.9g}")
