"""Rows of each kind that the classify and embed objectives read."""

import random

_rng = random.Random(0)


def _word(letters="abcdefghijklmnopqrstuvwxyz"):
    return "".join(_rng.choices(letters, k=_rng.randint(3, 9)))


LABELLED = [
    {"text": f"{_word()} {_word(letters)}", "label": label}
    for _ in range(8)
    for label, letters in ((2, "abc"), (10, "klm"), ("fig", "xyz"))
]
PAIRS = [{"anchor": _word(), "positive": _word()} for _ in range(12)]
TRIPLETS = [row | {"negative": _word()} for row in PAIRS]
SCORED = [{"sentence1": _word(), "sentence2": _word(), "score": index // 2 / 2} for index in range(12)]
KINDS = {"labelled": LABELLED, "pairs": PAIRS, "triplets": TRIPLETS, "scored": SCORED}
