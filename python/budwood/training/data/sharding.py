"""Dividing a step's rows among ranks. A step waits for its slowest, so the largest share counts."""

import bisect
import itertools
from collections.abc import Sequence

from budwood.chat.loss_masks import TokenRow, common_prefix_length

_Hands = list[list[int]]


def deal(rows: Sequence[TokenRow], ranks: int, share_prefixes: bool) -> _Hands:
    """The row numbers of each rank. Every rank works out the same answer by itself."""
    hands = _by_length(rows, ranks)
    if share_prefixes and ranks > 1:
        # Rows that begin alike cost less together, which may be worth a less even split.
        hands = min(
            hands, _by_prefix(rows, ranks), key=lambda choice: max(_cost(rows, hand) for hand in choice)
        )
    return [sorted(hand) for hand in hands]


def shareable(row: TokenRow, stem: TokenRow) -> int:
    """How many of a row's inputs the stem can compute for it. One that predicts a target must be its own."""
    return common_prefix_length(row.tokens[: row.targets[0] - 1], stem.tokens[:-1]) if row.targets else 0


def _by_length(rows: Sequence[TokenRow], ranks: int) -> _Hands:
    """Longest first, to whichever rank has least."""
    hands: _Hands = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for number in sorted(range(len(rows)), key=lambda number: -len(rows[number].tokens)):
        hand = loads.index(min(loads))
        hands[hand].append(number)
        loads[hand] += len(rows[number].tokens)
    return hands


def _by_prefix(rows: Sequence[TokenRow], ranks: int) -> _Hands:
    """Runs of neighbours in sorted order, cut at the least limit on their cost that leaves no row over."""
    order = sorted(range(len(rows)), key=lambda number: rows[number].tokens)
    savings = [0] + [shareable(rows[b], rows[a]) for a, b in itertools.pairwise(order)]

    def cut(limit: int) -> _Hands:
        hands: _Hands = []
        load = 0
        for number, saving in zip(order, savings, strict=True):
            load += len(rows[number].tokens) - saving
            if not hands or load > limit:
                hands.append([])
                load = len(rows[number].tokens)
            hands[-1].append(number)
        return hands

    limits = range(sum(len(row.tokens) for row in rows) + 1)
    hands = cut(bisect.bisect_left(limits, True, key=lambda limit: len(cut(limit)) <= ranks))
    return hands + [[] for _ in range(ranks - len(hands))]


def _cost(rows: Sequence[TokenRow], hand: list[int]) -> int:
    ordered = sorted((rows[number] for number in hand), key=lambda row: row.tokens)
    return sum(len(row.tokens) for row in ordered) - sum(
        shareable(b, a) for a, b in itertools.pairwise(ordered)
    )
