"""Judging a model's answers, and telling those that are labels from free text."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

_MAX_LABELS = 1000
_MAX_LABEL_CHARACTERS = 100
_CONFUSIONS = 10


class Prediction(NamedTuple):
    """The answer to the row at an index of its source."""

    row: int
    expected: Any
    predicted: Any


class Confusion(NamedTuple):
    """How many rows with one label got another."""

    expected: str
    predicted: str
    rows: int


class Judgement(NamedTuple):
    """The answers as they are shown, and what `Evaluation` reports of them."""

    answers: Sequence[Prediction]
    metrics: dict[str, float]
    exact_match: float | None = None
    confusions: tuple[Confusion, ...] = ()


def judge_answers(answers: Sequence[Prediction], known: Sequence[str] | None) -> Judgement:
    """Exact match, and more if the expected answers are among the `known` labels, or look like labels."""
    pairs, share = [(each.expected, each.predicted) for each in answers], share_right(answers)
    expected = [label for label, _ in pairs]
    labels = known if known and not set(expected).isdisjoint(known) else find_labels(expected)
    if not labels:
        return Judgement(answers, {}, share)
    wrong = Counter(sorted(pair for pair in pairs if pair[0] != pair[1]))
    confusions = tuple(Confusion(*pair, rows) for pair, rows in wrong.most_common(_CONFUSIONS))
    return Judgement(answers, {"accuracy": share, "macro_f1": macro_f1(pairs, labels)}, share, confusions)


def share_right(answers: Sequence[Prediction]) -> float:
    """How many of the answers are the expected ones, from 0 to 1."""
    return sum(each.expected == each.predicted for each in answers) / max(len(answers), 1)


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
    scores = [2 * right[label] / (expected[label] + predicted[label]) for label in sorted(present)]
    return sum(scores) / len(scores)
