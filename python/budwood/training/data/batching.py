"""Which rows make each step, which rank takes each, and how they are laid out for the model."""

import threading
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from budwood import _core
from budwood.chat.loss_masks import TokenRow
from budwood.data import DataLoader
from budwood.mpi import Ranks
from budwood.nn import Batch
from budwood.tensors import Tensor, from_numpy
from budwood.training.data.corpus import Corpus
from budwood.training.data.sharding import deal, shareable

# Activations grow with a pass's tokens, and beyond a few hundred the products run no faster. The gradient is
# the same however rows are grouped, so a batch with more is split.
PASS_TOKENS = 384
_STEM_CANDIDATES = 8
_WINDOW_STEPS = 1 << 16  # a loader lists its indices in advance


class Pass(NamedTuple):
    """The input of one forward and backward pass."""

    batch: Batch
    targets: Tensor  # one token for each logit row
    row_keys: Tensor  # for dropout: each token's row within the step, and its position in that row


@dataclass(frozen=True)
class Step:
    """One rank's share of a step. The counts are of that share too."""

    passes: list[Pass]
    tokens: int
    targets: int
    skipped: int


class Steps:
    """The endless sequence of steps over a corpus. Each is a function of its index, so resuming is indexing.

    The last step of an epoch takes the rows that are left.
    """

    def __init__(
        self,
        corpus: Corpus,
        ranks: Ranks,
        *,
        batch_size: int,
        accumulate: int = 1,
        seed: int | None = None,
        share_prefixes: bool = True,
        max_rows: int | None = None,
        adapter: _core.Adapter | None = None,
    ) -> None:
        """`seed` shuffles each epoch anew. `max_rows` thins the corpus evenly, in place of shuffling."""
        self.rows = min(len(corpus), max_rows or len(corpus))
        self.rows_per_step = batch_size * accumulate
        self.per_epoch = -(-self.rows // self.rows_per_step)
        self._corpus = corpus
        self._ranks = ranks
        self._batch_size = batch_size
        self._seed = seed
        self._share_prefixes = share_prefixes
        self._adapter = adapter
        self._orders: dict[int, NDArray[np.int64]] = {}
        self._orders_lock = threading.Lock()

    def position(self, index: int) -> tuple[int, int]:
        """The epoch, and the row in its order, at which a step starts."""
        epoch, step = divmod(index, self.per_epoch)
        return epoch, step * self.rows_per_step

    def index(self, epoch: int, row: int) -> int:
        """The step that holds that row."""
        return epoch * self.per_epoch + min(row // self.rows_per_step, self.per_epoch)

    def __getitem__(self, index: int) -> Step:
        rows = [self._corpus[row] for row in self._rows_of(index)]
        mine = deal(rows, self._ranks.size, self._share_prefixes)[self._ranks.rank]
        usable = {number: rows[number] for number in mine if rows[number].targets}
        return Step(
            [lay_out(group, self._share_prefixes, self._adapter) for group in self._groups(usable)],
            tokens=sum(len(row.tokens) for row in usable.values()),
            targets=sum(len(row.targets) for row in usable.values()),
            skipped=len(mine) - len(usable),
        )

    def _groups(self, rows: dict[int, TokenRow]) -> Iterator[dict[int, TokenRow]]:
        group: dict[int, TokenRow] = {}
        computed = 0
        for number, row in rows.items():
            shared = shareable(row, next(iter(group.values()))) if group and self._share_prefixes else 0
            if group and (
                len(group) == self._batch_size or computed + len(row.tokens) - shared > PASS_TOKENS
            ):
                yield group
                group, computed, shared = {}, 0, 0
            group[number] = row
            computed += len(row.tokens) - shared
        if group:
            yield group

    def _rows_of(self, index: int) -> list[int]:
        epoch, start = self.position(index)
        span = range(start, min(start + self.rows_per_step, self.rows))
        if self._seed is None:
            return [row * len(self._corpus) // self.rows for row in span]
        with self._orders_lock:
            if epoch not in self._orders:
                # Workers straddle the end of an epoch, so its neighbour stays.
                self._orders = {near: order for near, order in self._orders.items() if abs(near - epoch) == 1}
                # NumPy promises the same raw bits for ever, but not the same `permutation`.
                self._orders[epoch] = np.random.PCG64([self._seed, epoch]).random_raw(self.rows).argsort()
            return [int(row) for row in self._orders[epoch][span.start : span.stop]]


def lay_out(rows: dict[int, TokenRow], share_prefixes: bool, adapter: _core.Adapter | None = None) -> Pass:
    """Rows, by their number in the step, as one ragged batch. A row's last token is a target and no input.

    With `share_prefixes`, one row leads, and each other starts where it parts from that one.
    """
    starts = dict.fromkeys(rows, 0)
    if share_prefixes and len(rows) > 1:
        choices = (_starts_after(stem, rows) for stem in list(rows)[:_STEM_CANDIDATES])
        starts = max(choices, key=lambda choice: sum(choice.values()))
    inputs, logit_rows, targets = [], [], []
    keys: list[int] = []
    for number, start in starts.items():
        row = rows[number]
        logit_rows += [len(keys) + position - 1 - start for position in row.targets]
        targets += [row.tokens[position] for position in row.targets]
        keys += [number << 32 | position for position in range(start, len(row.tokens) - 1)]
        inputs.append(row.tokens[start:-1])
    adapters = None if adapter is None else [adapter] * len(inputs)
    return Pass(
        Batch(inputs, starts=list(starts.values()), logit_rows=logit_rows, adapters=adapters),
        from_numpy(np.array(targets, np.int64)),
        from_numpy(np.array(keys, np.int64)),
    )


def _starts_after(stem: int, rows: dict[int, TokenRow]) -> dict[int, int]:
    return {stem: 0} | {number: shareable(row, rows[stem]) for number, row in rows.items() if number != stem}


@dataclass(frozen=True)
class _Window:
    steps: Steps
    indices: range

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Step:
        return self.steps[self.indices[index]]


def prefetch(steps: Steps, indices: range, workers: int) -> Generator[Step, None, None]:
    """Those steps, read, tokenised and laid out ahead of their use. Close it to stop the workers."""
    for start in range(0, len(indices), _WINDOW_STEPS):
        window = _Window(steps, indices[start : start + _WINDOW_STEPS])
        yield from DataLoader(window, collate_fn=lambda one: one[0], num_workers=workers, seed=0)
