"""Which rows make each step, and which rank takes each."""

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from budwood.chat.loss_masks import TokenRow
from budwood.data import DataLoader, Subset
from budwood.mpi import Ranks
from budwood.progress import ProgressCallback
from budwood.training.data.batching import sequence_id
from budwood.training.data.columns import E
from budwood.training.data.corpus import Corpus, EncodedRow
from budwood.training.data.sharding import shard_rows

_T = TypeVar("_T")
_ROWS_PER_CALL = 64  # between reports of progress
_WINDOW_STEPS = 1 << 16  # a loader lists its indices in advance


@dataclass(frozen=True)
class Shard(Generic[E]):
    """One rank's share of a step."""

    rows: dict[int, EncodedRow[E]]  # by their number in the step
    skipped: int  # more were this rank's, and proved empty
    batch_size: int  # the most rows of a micro-batch
    whole_step: Sequence[EncodedRow[E]] = ()  # every rank's rows

    @property
    def sequences(self) -> dict[int, TokenRow]:
        """The rows' sequences, by their ids."""
        return {
            sequence_id(number, index): sequence
            for number, row in self.rows.items()
            for index, sequence in enumerate(row.sequences)
        }


class Steps(Generic[E]):
    """The endless sequence of steps over a corpus. Each is a function of its index, so resuming is indexing.

    The last step of an epoch takes the rows that are left.
    """

    def __init__(
        self,
        corpus: Corpus[E],
        ranks: Ranks,
        batch_size: int,
        accumulate: int = 1,
        seed: int | None = None,
        share_prefixes: bool = True,
        max_rows: int | None = None,
    ) -> None:
        """`seed` shuffles each epoch anew. `max_rows` thins the corpus evenly, in place of shuffling."""
        self.corpus = corpus
        self.rows = min(len(corpus), max_rows or len(corpus))
        self.rows_per_step = batch_size * accumulate
        self.per_epoch = -(-self.rows // self.rows_per_step)
        self._ranks = ranks
        self._batch_size = batch_size
        self._seed = seed
        self._share_prefixes = share_prefixes
        self._orders: dict[int, NDArray[np.int64]] = {}
        self._orders_lock = threading.Lock()

    def position(self, index: int) -> tuple[int, int]:
        """The epoch, and the row in its order, at which a step starts."""
        epoch, step = divmod(index, self.per_epoch)
        return epoch, step * self.rows_per_step

    def index(self, epoch: int, row: int) -> int:
        """The step that holds that row."""
        return epoch * self.per_epoch + min(row // self.rows_per_step, self.per_epoch)

    def __getitem__(self, index: int) -> Shard[E]:
        rows = [self.corpus[row] for row in self._rows_of(index)]
        longest = [
            max(row.sequences, key=lambda one: len(one.tokens), default=TokenRow([], [])) for row in rows
        ]
        mine = shard_rows(longest, self._ranks.size, self._share_prefixes)[self._ranks.rank]
        usable = {number: rows[number] for number in mine if rows[number].sequences}
        return Shard(usable, len(mine) - len(usable), self._batch_size, rows)

    def prefetch(self, indices: range, workers: int) -> Generator[Shard[E], None, None]:
        """Those steps, read and tokenised ahead of their use. Close it to stop the workers."""
        for start in range(0, len(indices), _WINDOW_STEPS):
            window = Subset(self, indices[start : start + _WINDOW_STEPS])
            yield from DataLoader(window, collate_fn=lambda one: one[0], num_workers=workers, seed=0)

    def _rows_of(self, index: int) -> list[int]:
        epoch, start = self.position(index)
        span = range(start, min(start + self.rows_per_step, self.rows))
        if self._seed is None:
            return [row * len(self.corpus) // self.rows for row in span]
        with self._orders_lock:
            if epoch not in self._orders:
                # Workers straddle the end of an epoch, so its neighbour stays.
                self._orders = {near: order for near, order in self._orders.items() if abs(near - epoch) == 1}
                # NumPy promises the same raw bits for ever, but not the same `permutation`.
                self._orders[epoch] = np.random.PCG64([self._seed, epoch]).random_raw(self.rows).argsort()
            return [int(row) for row in self._orders[epoch][span.start : span.stop]]


def map_rows(
    work: Callable[[list[EncodedRow[E]]], Iterable[_T]],
    corpus: Corpus[E],
    ranks: Ranks,
    stage: str,
    progress: ProgressCallback,
) -> list[_T]:
    """What `work` makes of the rows that have a sequence. The ranks divide them, and share the results."""
    mine = range(ranks.rank, len(corpus), ranks.size)
    found: list[_T] = []
    for start in range(0, len(mine), _ROWS_PER_CALL):
        indices = mine[start : start + _ROWS_PER_CALL]
        if rows := [row for row in map(corpus.__getitem__, indices) if row.sequences]:
            found += work(rows)
        progress(stage, start + len(indices), len(mine))
    return [each for theirs in ranks.all_gather(found) for each in theirs]
