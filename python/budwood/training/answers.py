"""Answers that are labels: telling them from free text, and judging predictions of them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from budwood.io.companions import LABELS_FILE as LABELS_FILE

_MAX_LABELS = 1000
_MAX_LABEL_CHARACTERS = 100
_CONFUSIONS = 10


class Confusion(NamedTuple):
    """How many rows with one label got another."""

    expected: str
    predicted: str
    rows: int


def find_labels(answers: Iterable[str]) -> list[str] | None:
    """The distinct answers in order, if they are short, few, and used twice or more on average."""
    counts = Counter[str]()
    for answer in answers:
        counts[answer] += 1
        if len(counts) > _MAX_LABELS or len(answer) > _MAX_LABEL_CHARACTERS or len(answer.splitlines()) != 1:
            return None
    return sorted(counts) if 1 < len(counts) <= counts.total() / 2 else None


def macro_f1(pairs: Sequence[tuple[str, str]], labels: Iterable[str]) -> float:
    """The mean F1 of (expected, predicted) pairs over the labels that occur, but for invented ones."""
    expected, predicted = (Counter(side) for side in zip(*pairs, strict=True))
    right = Counter(label for label, answer in pairs if label == answer)
    present = expected.keys() | (predicted.keys() & set(labels))
    return sum(2 * right[label] / (expected[label] + predicted[label]) for label in sorted(present)) / len(
        present
    )


def confusions(pairs: Sequence[tuple[str, str]]) -> list[Confusion]:
    """The commonest mistakes."""
    wrong = Counter(sorted(pair for pair in pairs if pair[0] != pair[1]))
    return [Confusion(*pair, rows) for pair, rows in wrong.most_common(_CONFUSIONS)]
