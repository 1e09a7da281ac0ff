"""Rounding a matrix to int4 so that its outputs change least: GPTQ, in the form of LDLQ.

For inputs X, this factors H = XᵀX as U D Uᵀ, with U unit upper triangular. The core does the rounding.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from budwood import _core
from budwood.lora.algebra.changes import Array
from budwood.tensors import from_numpy

_GROUP = 32  # weights that share a grid
_DAMPING = 0.01  # of H's mean diagonal


class Feedback(NamedTuple):
    """H's factors, for the columns in the order of rounding, padded to whole groups."""

    order: NDArray[np.intp]
    lower: Array  # Uᵀ
    costs: Array  # D

    @classmethod
    def of(cls, gram: Array) -> "Feedback":
        """The groups with the largest inputs go first, while there are most columns left to make amends."""
        gram = np.pad(gram / (gram.diagonal().mean() or 1), (0, -len(gram) % _GROUP))
        sizes = gram.diagonal().reshape(-1, _GROUP)
        groups = np.argsort(-sizes.sum(1), kind="stable")
        order = (groups[:, None] * _GROUP + np.argsort(-sizes[groups], axis=1, kind="stable")).ravel()
        backwards = gram[np.ix_(order[::-1], order[::-1])]
        while True:
            backwards[np.diag_indices(len(order))] += _DAMPING
            try:
                root = np.linalg.cholesky(backwards)[::-1, ::-1]
            except np.linalg.LinAlgError:  # f32's errors in H can outweigh the damping
                backwards[np.diag_indices(len(order))] *= 1.1
            else:
                return cls(order, np.ascontiguousarray((root / root.diagonal()).T), root.diagonal() ** 2)


def round_to_int4(weights: Array, feedback: Feedback) -> _core.PackedWeight:
    """The [outputs, inputs] matrix, in the kernels' own int4."""
    return _core.PackedWeight.calibrated_int4(*map(from_numpy, (weights, *feedback)))
