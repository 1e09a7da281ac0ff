"""Rows as steps, shards and micro-batches."""

import numpy as np
from hypothesis import given, strategies as st

from budwood.chat.loss_masks import TokenRow
from budwood.mpi import Ranks
from budwood.training import FinetuneConfig
from budwood.training.data import batching
from budwood.training.data.sharding import shard_rows
from budwood.training.data.steps import Steps
from budwood.training.objectives import OBJECTIVES


def test_shared_prefixes_stop_before_a_token_that_predicts_a_target():
    rows = [
        TokenRow([9, 8, 1], [2]),
        TokenRow([1, 2, 3, 4, 5, 6], [5]),
        TokenRow([1, 2, 3, 7, 8], [4]),
        TokenRow([1, 2, 3, 4], [2, 3]),
    ]
    part = batching.collate(dict(enumerate(rows)), share_prefixes=True)
    batch, targets = part.batch(), part.targets
    assert batch.tokens.tolist() == [1, 2, 3, 9, 8, 4, 5, 7]  # the last row leads, which saves most
    assert batch.positions.tolist() == [0, 1, 2, 0, 1, 3, 4, 3]
    assert (batch.logit_rows.tolist(), targets.tolist()) == ([1, 2, 4, 6, 7], [3, 4, 1, 6, 8])


@given(st.lists(st.lists(st.integers(0, 2), max_size=8), min_size=1, max_size=9), st.integers(1, 5))
def test_every_row_goes_to_one_rank(tokens, ranks):
    shards = shard_rows([TokenRow(row, [len(row) - 1] * (len(row) > 1)) for row in tokens], ranks, True)
    assert len(shards) == ranks
    assert sorted(number for shard in shards for number in shard) == list(range(len(tokens)))


def test_rows_that_begin_alike_go_to_the_same_rank_if_that_saves_work():
    rows = [TokenRow([first] * 20 + [9] * length, [20]) for first, length in ((1, 4), (1, 3), (2, 2), (2, 1))]
    assert shard_rows(rows, 2, share_prefixes=True) == [[0, 1], [2, 3]]
    assert shard_rows(rows, 2, share_prefixes=False) == [[0, 3], [1, 2]]


def test_each_epoch_has_every_row_once_in_a_new_order(model):
    train = OBJECTIVES["sft"](model, FinetuneConfig()).open(
        [f"x{letter}" for letter in "ABCDEFGHIJ"], "train"
    )
    steps = Steps(train, Ranks(), batch_size=4, seed=0)
    firsts = [[row.sequences[0].tokens[1] for row in steps[index].rows.values()] for index in range(6)]
    assert list(map(len, firsts)) == [4, 4, 2, 4, 4, 2]
    one, two = (np.concatenate(firsts[start : start + 3]).tolist() for start in (0, 3))
    assert len(set(one)) == 10
    assert sorted(one) == sorted(two) != one != two
