"""The losses of embedding models, on the unit vectors of one batch.

Each yields its sum in parts, so that no matrix has more than `_ANCHORS` rows however large the batch.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from budwood import _core
from budwood.tensors import Tensor, from_numpy

SCALE = 20.0  # of a cosine, to make a logit
_ANCHORS = 512
_HIDDEN = -1e4  # as a logit, its probability is exactly 0


class Part(NamedTuple):
    """The summed loss of so many rows."""

    total: Tensor
    rows: int


def multiple_negatives(anchors: Tensor, candidates: Tensor, names: Sequence[Hashable]) -> Iterator[Part]:
    """InfoNCE: anchor i must pick candidate i among all. Another with the same name is no negative."""
    ids = _numbered(names)
    for rows in _chunks(len(anchors)):
        twins = ids[rows, None] == ids
        twins[np.arange(len(rows)), rows] = False
        logits = _logits(anchors, rows, candidates, twins)
        yield Part(_core.cross_entropy(logits, from_numpy(rows), -100, False).sum(), len(rows))


def pearson(first: Tensor, second: Tensor, scores: Sequence[float]) -> Iterator[Part]:
    """1 - the correlation of the pairs' cosines with their scores, which may be on any scale."""
    if min(scores) == max(scores):
        return
    centred = np.array(scores) - np.mean(scores)
    wanted = from_numpy((centred / np.sqrt((centred * centred).sum())).astype(np.float32))
    cosines = (first * second).sum(1)
    cosines = cosines - cosines.mean()
    correlation = (cosines * wanted).sum() / (cosines.square().sum() + 1e-12).sqrt()
    yield Part((1 - correlation) * len(scores), len(scores))


def supervised_contrastive(vectors: Tensor, labels: Sequence[Hashable]) -> Iterator[Part]:
    """SupCon: the mean log-probability of picking each other text of the same label, where there is one."""
    ids = _numbered(labels)
    for rows in _chunks(len(vectors)):
        itself = rows[:, None] == np.arange(len(ids))
        alike = ((ids[rows, None] == ids) & ~itself).astype(np.float32)
        shares = from_numpy(alike / np.maximum(alike.sum(1, keepdims=True), 1))
        total = -(_logits(vectors, rows, vectors, itself).log_softmax(-1) * shares).sum()
        yield Part(total, int(alike.any(1).sum()))


def _logits(
    anchors: Tensor, rows: NDArray[np.int64], candidates: Tensor, hidden: NDArray[np.bool_]
) -> Tensor:
    cosines = anchors.index_select(0, from_numpy(rows)) @ candidates.T
    return (cosines * SCALE).masked_fill(from_numpy(hidden), _HIDDEN)


def _chunks(count: int) -> Iterator[NDArray[np.int64]]:
    return (np.arange(start, min(start + _ANCHORS, count)) for start in range(0, count, _ANCHORS))


def _numbered(names: Sequence[Hashable]) -> NDArray[np.int64]:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in names])
