"""Rounding a matrix to int4 so that its outputs change least, and not its weights.

For inputs X, the error E of the weights costs tr(E H Eᵀ), with H = XᵀX. Write H = U D Uᵀ, with U unit upper
triangular. If each column is rounded in turn, after adding the earlier errors weighted by U, the cost is the
sum of D times each squared rounding error. This is GPTQ in the form of LDLQ, which inverts nothing.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from budwood import _core
from budwood.lora.algebra.changes import Array
from budwood.tensors import from_numpy

_GROUP = 32  # weights that share a grid
_TOP = 15  # the highest code
_WEIGHT_NORM = 65_000  # the bound on an output's integers, from kernels/layout.h

_DAMPING = 0.01  # of H's mean diagonal
# A group's grids: each end is moved inwards by one of these shares of its range.
_CLIPS = np.array([-0.02, 0, 0.025, 0.055], np.float32)
_FINALISTS = 4  # the best of those under plain rounding, which are then tried with feedback
_ROWS = 512  # at a time, which keeps the search in the cache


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
    padded = np.pad(weights, ((0, 0), (0, -weights.shape[1] % _GROUP)))
    pieces = [_round_rows(padded[start : start + _ROWS], feedback) for start in range(0, len(padded), _ROWS)]
    codes, multipliers, zeros, scales = map(np.concatenate, zip(*pieces, strict=True))
    parts = codes[:, : weights.shape[1]], multipliers, zeros, scales
    return _core.PackedWeight.from_int4(*map(from_numpy, parts))


def _round_rows(weights: Array, feedback: Feedback, margin: float = 1.15) -> Iterable[NDArray[Any]]:
    """Codes, multipliers, zeros and scales. The `margin` is for what feedback adds to the weights."""
    rows, depth = weights.shape
    # Dividing by the peaks keeps squares in range.
    peaks = np.abs(weights).max(1, keepdims=True) + np.float32(1e-30)
    relative = weights / peaks
    groups = relative.reshape(rows, -1, _GROUP)
    widest = (groups.max(2, initial=0) - groups.min(2, initial=0)).max(1)
    units = margin * np.maximum(np.linalg.norm(relative, axis=1) / _WEIGHT_NORM, widest / (_TOP * 255)) + 1e-9
    # Arrays are [depth, rows] from here on.
    exact = np.ascontiguousarray((relative / units[:, None])[:, feedback.order].T)
    errors = np.empty_like(exact)
    codes = np.empty((depth, rows), np.uint8)
    multipliers, zeros = np.empty((2, depth // _GROUP, rows), np.uint8)
    for start in range(0, depth, _GROUP):
        span, group = slice(start, start + _GROUP), feedback.order[start] // _GROUP
        targets = exact[span] + feedback.lower[span, :start] @ errors[:start]
        grids = _finalists(targets, feedback.costs[span])
        chosen = _round_group(exact[span], targets, *grids, feedback.lower[span, span], feedback.costs[span])
        errors[span], codes[feedback.order[span]], multipliers[group], zeros[group] = chosen
    if np.linalg.norm(exact - errors, axis=0).max() > 0.999 * _WEIGHT_NORM:
        return _round_rows(weights, feedback, 1.5 * margin)
    return codes.T, multipliers.T, zeros.T, units * peaks[:, 0]


def _finalists(targets: Array, costs: Array) -> tuple[Array, Array]:
    """Multipliers and zeros, [finalist, row]. Each clipped grid is fitted again to its own codes."""
    low, high = targets.min(0, initial=0), targets.max(0, initial=0)
    below, above = (clips.reshape(-1, 1) for clips in np.meshgrid(_CLIPS, _CLIPS))
    extent = np.maximum(high - low, _TOP)
    codes = targets - (low + below * extent)[:, None]
    codes *= (_TOP / ((1 - below - above) * extent))[:, None]
    np.rint(codes, out=codes).clip(0, _TOP, out=codes)

    shares = costs / costs.sum()
    mean, mean_code = shares @ targets, shares @ codes
    variance = np.maximum(shares @ (codes * codes) - mean_code**2, 1e-4)
    covariance = shares @ (codes * targets) - mean_code * mean
    best = np.argsort(-(covariance**2) / variance, axis=0, kind="stable")[:_FINALISTS], np.arange(len(mean))
    mean_code, variance, covariance = mean_code[best], variance[best], covariance[best]
    # A grid must span zero, so the step is fitted again with the zero point held within its range.
    distance = mean_code - (mean_code - mean / np.maximum(covariance / variance, 1)).clip(0, _TOP)
    multipliers = np.rint((covariance + mean * distance) / (variance + distance**2)).clip(1, 255)
    return multipliers, np.rint(16 * (mean_code - mean / multipliers)).clip(0, 255)


def _round_group(
    exact: Array, targets: Array, multipliers: Array, zeros: Array, lower: Array, costs: Array
) -> tuple[Array, Array, Array, Array]:
    """Round on every finalist's grid. Returns the errors, codes, multiplier and zero of each row's best."""
    offsets = zeros * multipliers // 16
    exact, targets = exact[:, None] + offsets, targets[:, None] + offsets
    errors, codes = np.empty((2, *targets.shape), np.float32)
    flat_errors, flat_targets = errors.reshape(_GROUP, -1), targets.reshape(_GROUP, -1)
    for column in range(_GROUP):
        flat_targets[column] += lower[column, :column] @ flat_errors[:column]
        np.minimum(np.maximum(np.rint(targets[column] / multipliers), 0), _TOP, out=codes[column])
        errors[column] = exact[column] - codes[column] * multipliers
    cost = costs @ ((targets - codes * multipliers) ** 2).reshape(_GROUP, -1)
    best, rows = cost.reshape(multipliers.shape).argmin(0), np.arange(multipliers.shape[1])
    return errors[:, best, rows], codes[:, best, rows], multipliers[best, rows], zeros[best, rows]
