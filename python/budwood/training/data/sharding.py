"""Dividing a step's rows among ranks. A step waits for its slowest, so the largest shard counts."""

import bisect
import itertools
from collections.abc import Sequence

from budwood.chat.loss_masks import TokenRow, common_prefix_length

_Shards = list[list[int]]


def shard_rows(rows: Sequence[TokenRow], ranks: int, share_prefixes: bool) -> _Shards:
    """The row numbers of each rank. Every rank works out the same answer by itself."""
    shards = _by_length(rows, ranks)
    if share_prefixes and ranks > 1:
        # Rows that begin alike cost less together, which may be worth a less even split.
        shards = min(
            shards, _by_prefix(rows, ranks), key=lambda choice: max(_cost(rows, shard) for shard in choice)
        )
    return [sorted(shard) for shard in shards]


def shareable(row: TokenRow, leader: TokenRow) -> int:
    """How many of a row's inputs the leader can compute. One that predicts a target must be its own."""
    return common_prefix_length(row.tokens[: row.targets[0] - 1], leader.tokens[:-1]) if row.targets else 0


def _by_length(rows: Sequence[TokenRow], ranks: int) -> _Shards:
    """Longest first, to whichever rank has least."""
    shards: _Shards = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for number in sorted(range(len(rows)), key=lambda number: -len(rows[number].tokens)):
        shard = loads.index(min(loads))
        shards[shard].append(number)
        loads[shard] += len(rows[number].tokens)
    return shards


def _by_prefix(rows: Sequence[TokenRow], ranks: int) -> _Shards:
    """Runs of neighbours in sorted order, cut at the least limit on their cost that leaves no row over."""
    order = sorted(range(len(rows)), key=lambda number: rows[number].tokens)
    savings = [0] + [shareable(rows[b], rows[a]) for a, b in itertools.pairwise(order)]

    def cut(limit: int) -> _Shards:
        shards: _Shards = []
        load = 0
        for number, saving in zip(order, savings, strict=True):
            load += len(rows[number].tokens) - saving
            if not shards or load > limit:
                shards.append([])
                load = len(rows[number].tokens)
            shards[-1].append(number)
        return shards

    limits = range(sum(len(row.tokens) for row in rows) + 1)
    shards = cut(bisect.bisect_left(limits, True, key=lambda limit: len(cut(limit)) <= ranks))
    return shards + [[] for _ in range(ranks - len(shards))]


def _cost(rows: Sequence[TokenRow], shard: list[int]) -> int:
    ordered = sorted((rows[number] for number in shard), key=lambda row: row.tokens)
    return sum(len(row.tokens) for row in ordered) - sum(
        shareable(b, a) for a, b in itertools.pairwise(ordered)
    )
