"""Token sequences as micro-batches: the ragged inputs of one forward and backward pass each."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from budwood import _core
from budwood.chat.loss_masks import TokenRow
from budwood.nn import Batch
from budwood.tensors import Tensor, from_numpy
from budwood.training.data.sharding import shareable

# Activations grow with a micro-batch's tokens, and beyond a few hundred the products run no faster.
MICRO_BATCH_TOKENS = 384
_LEADER_CANDIDATES = 8


class MicroBatch(NamedTuple):
    """Sequences laid end to end. A sequence's last token is a target and no input.

    Attributes:
        sequences: By their ids, in the order in which they lie.
        starts: How many leading tokens of each the first computes for it.
    """

    sequences: dict[int, TokenRow]
    starts: list[int]

    @property
    def tokens(self) -> int:
        """All real tokens, shared ones included."""
        return sum(len(row.tokens) for row in self.sequences.values())

    @property
    def targets(self) -> Tensor:
        """One token for each logit row."""
        return _int64([row.tokens[position] for row in self.sequences.values() for position in row.targets])

    @property
    def row_keys(self) -> Tensor:
        """For dropout: each input's sequence and position, which no batching changes."""
        spans = zip(self.sequences.items(), self.starts, strict=True)
        return _int64(
            [id << 32 | at for (id, row), start in spans for at in range(start, len(row.tokens) - 1)]
        )

    def batch(self, adapter: _core.Adapter | None = None) -> Batch:
        """The model's input, which asks for the logits that predict the targets."""
        inputs, logit_rows, offset = [], [], 0
        for row, start in zip(self.sequences.values(), self.starts, strict=True):
            logit_rows += [offset + position - 1 - start for position in row.targets]
            inputs.append(row.tokens[start:-1])
            offset += len(inputs[-1])
        adapters = None if adapter is None else [adapter] * len(inputs)
        return Batch(inputs, starts=self.starts, logit_rows=logit_rows, adapters=adapters)


def sequence_id(row: int, sequence: int) -> int:
    """Names a sequence within a step, by its row's number there and its own number in the row."""
    return sequence << 20 | row


def micro_batches(
    sequences: Mapping[int, TokenRow], most: int, share_prefixes: bool, budget: int | None = None
) -> Iterator[MicroBatch]:
    """Groups of at most so many sequences, and about `budget` computed tokens. The gradient is the same."""
    budget = budget or MICRO_BATCH_TOKENS
    group: dict[int, TokenRow] = {}
    computed = 0
    for id, row in sequences.items():
        shared = shareable(row, next(iter(group.values()))) if group and share_prefixes else 0
        if group and (len(group) == most or computed + len(row.tokens) - shared > budget):
            yield collate(group, share_prefixes)
            group, computed, shared = {}, 0, 0
        group[id] = row
        computed += len(row.tokens) - shared
    if group:
        yield collate(group, share_prefixes)


def collate(sequences: Mapping[int, TokenRow], share_prefixes: bool) -> MicroBatch:
    """With `share_prefixes`, one sequence leads, and each other starts where it parts from that one."""
    starts = dict.fromkeys(sequences, 0)
    if share_prefixes and len(sequences) > 1:
        choices = (_starts_after(leader, sequences) for leader in list(sequences)[:_LEADER_CANDIDATES])
        starts = max(choices, key=lambda choice: sum(choice.values()))
    return MicroBatch({id: sequences[id] for id in starts}, list(starts.values()))


def _starts_after(leader: int, sequences: Mapping[int, TokenRow]) -> dict[int, int]:
    return {leader: 0} | {
        id: shareable(row, sequences[leader]) for id, row in sequences.items() if id != leader
    }


def _int64(values: list[int]) -> Tensor:
    return from_numpy(np.array(values, np.int64))
