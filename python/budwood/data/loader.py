"""Reading a dataset in batches, ahead of time if asked, with the same result for any number of workers."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from budwood import _core
from budwood.checks import whole_number
from budwood.data.collate import default_collate, default_convert
from budwood.data.datasets import IterableDataset, Subset, TensorDataset
from budwood.data.samplers import RandomSampler, Sampler, SequentialSampler, batched, count_batches
from budwood.data.workers import prefetched
from budwood.errors import DTypeError, InvalidArgumentError, StateError
from budwood.tensors import Generator, from_numpy
from budwood.tensors.random import keyed, next_key

# Kinds of random stream, which keep the keys of an epoch's order, items and batches apart.
_ORDER, _ITEM, _BATCH = range(3)

# Below this size, gathering a batch of tensors costs less than waking a worker to do it.
_INLINE_BYTES = 64 << 10


def rng() -> np.random.Generator:
    """A NumPy generator for random transforms. Each call starts a new stream.

    During a fetch, the streams depend only on the loader's seed, the epoch and the item's index.
    """
    return np.random.default_rng(next_key())


def get_worker_info() -> None:
    """None, as in PyTorch's main process: workers share one dataset, so it must not split itself."""


class DataLoader:
    """The batches of a dataset (see `Dataset`). Each iteration is the next epoch.

    `num_workers` C++ threads fetch at most `prefetch_depth` batches ahead, by default `prefetch_factor` (two)
    each. The order and every random draw during a fetch depend only on `seed`, the epoch and the index;
    without a seed, one is drawn from `generator` or the default generator. With a `batch_size` of
    None, items come one by one, without workers. Workers are threads of this process, so `pin_memory`,
    `worker_init_fn` and `persistent_workers` change nothing.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        *,
        seed: int | None = None,
        generator: Generator | None = None,
        prefetch_depth: int | None = None,
        prefetch_factor: int | None = None,
        worker_init_fn: object = None,
        persistent_workers: bool = False,
    ) -> None:
        readable = any(hasattr(dataset, name) for name in ("__getitem__", "__getitems__", "get_batch"))
        if isinstance(dataset, IterableDataset):
            if shuffle or sampler is not None or batch_sampler is not None:
                raise InvalidArgumentError("an IterableDataset has its own order, so no shuffle or sampler")
        elif not readable or not hasattr(dataset, "__len__"):
            raise DTypeError(
                f"a dataset needs __len__, and __getitem__ or get_batch; {type(dataset).__name__} lacks them"
            )
        if shuffle and sampler is not None:
            raise InvalidArgumentError("give shuffle or a sampler, not both")
        if batch_sampler is not None and (batch_size != 1 or shuffle or sampler is not None or drop_last):
            raise InvalidArgumentError("a batch_sampler replaces batch_size, shuffle, sampler and drop_last")
        if sampler is None:
            sampler = RandomSampler(dataset) if shuffle else SequentialSampler(dataset)
        self.dataset = dataset
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        self.sampler = sampler
        self.batch_sampler = batch_sampler
        self.collate_fn = collate_fn
        self.drop_last = drop_last
        workers = int(num_workers) if isinstance(num_workers, bool) else num_workers
        self.num_workers = whole_number("num_workers", workers, 0)
        each = 2 if prefetch_factor is None else whole_number("prefetch_factor", prefetch_factor, 1)
        depth = each * num_workers if prefetch_depth is None else prefetch_depth
        self.prefetch_depth = whole_number("prefetch_depth", depth, 1 if num_workers else 0)
        self.seed = next_key(generator) if seed is None else whole_number("seed", seed, 0)
        self.set_epoch(0)

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Make the next iteration this epoch, from batch number `start`. Earlier batches are not fetched."""
        self.epoch, self._start = whole_number("epoch", epoch, 0), whole_number("start", start, 0)

    def __len__(self) -> int:
        source: Any = self.sampler if self.batch_sampler is None else self.batch_sampler
        return count_batches(len(source), self.batch_size or 1, self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        epoch, start = self.epoch, self._start
        if self.batch_size is None or isinstance(self.dataset, IterableDataset):
            self.set_epoch(epoch + 1)
            return itertools.islice(self._streamed(epoch), start, None)
        with keyed(self.seed, epoch, _ORDER):
            order, offsets = self._plan(self.batch_size)
        self.set_epoch(epoch + 1)
        offsets = offsets[min(start, len(offsets) - 1) :]
        count = len(offsets) - 1

        dataset = self.dataset
        while type(dataset) is Subset:
            dataset, order = dataset.dataset, np.asarray(dataset.indices, np.int64)[order]

        fetch: Callable[[int], Any]
        workers = min(self.num_workers, count)
        if self.collate_fn is None and _is_plain_tensors(dataset):
            tensors = [each.detach() for each in dataset.tensors]
            order = np.where(order < 0, order + len(dataset), order)
            fetch = _core.TensorBatches(tensors, from_numpy(order), from_numpy(offsets))
            row_bytes = sum(each.nbytes for each in tensors) / max(len(dataset), 1)
            if row_bytes * (offsets[-1] - offsets[0]) < _INLINE_BYTES * count:
                workers = 0
        else:
            fetch = _Fetch(dataset, self.collate_fn, order, offsets, start, (self.seed, epoch))
        return prefetched(fetch, count, workers, self.prefetch_depth) if workers else map(fetch, range(count))

    def _streamed(self, epoch: int) -> Iterator[Any]:
        """Batches of a stream's items, or without a batch size any dataset's items, on this thread."""

        def batches() -> Iterator[Any]:
            items = self.dataset
            if not isinstance(items, IterableDataset):
                items = map(items.__getitem__, self.sampler)
            if self.batch_size is None:
                yield from map(self.collate_fn or default_convert, items)
            else:
                yield from map(
                    self.collate_fn or default_collate, batched(items, self.batch_size, self.drop_last)
                )

        keys, remaining, end = keyed(self.seed, epoch, _ITEM), batches(), object()
        while True:
            with keys:
                if (batch := next(remaining, end)) is end:
                    return
            yield batch

    def _plan(self, size: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """An epoch's indices, and the offsets at which its batches begin and the last ends."""
        if self.batch_sampler is not None:
            batches = [list(batch) for batch in self.batch_sampler]
            offsets = np.fromiter(itertools.accumulate(map(len, batches), initial=0), np.int64)
            return np.fromiter(itertools.chain.from_iterable(batches), np.int64), offsets
        if isinstance(self.sampler, Sampler) and type(self.sampler).__iter__ is Sampler.__iter__:
            order = self.sampler.indices().numpy()
        else:
            order = np.fromiter(self.sampler, np.int64)
        starts = np.arange(count_batches(len(order), size, self.drop_last) + 1) * size
        return order, starts.clip(max=len(order))


def _is_plain_tensors(dataset: object) -> bool:
    """Whether this is a TensorDataset to which no subclass has added a transform."""
    return getattr(type(dataset), "__getitem__", None) is TensorDataset.__getitem__ and not (
        hasattr(dataset, "get_batch") or hasattr(dataset, "__getitems__")
    )


class _Fetch:
    """Fetches one epoch's batches from Python, on whichever thread calls it."""

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[list[Any]], Any] | None,
        order: NDArray[np.int64],
        offsets: NDArray[np.int64],
        start: int,
        key: tuple[int, int],
    ) -> None:
        self._dataset = dataset
        self._collate = collate
        self._order = order
        self._offsets = offsets
        self._start = start
        self._key = key
        self._whole = _reads_whole_batches(dataset, collate)

    def __call__(self, position: int) -> Any:
        number = self._start + position
        indices = self._order[self._offsets[position] : self._offsets[position + 1]].tolist()
        try:
            with keyed(*self._key, _BATCH, number):
                return self._batch(indices)
        except StopIteration as error:  # it would pass for the end of the epoch
            raise StateError(f"the dataset raised StopIteration in batch {number}") from error
        except Exception as error:
            error.add_note(f"while fetching batch {number} of epoch {self._key[1]}")
            raise

    def _batch(self, indices: list[int]) -> Any:
        if self._whole:
            batch = self._dataset.get_batch(indices)
            return batch if self._collate is None else self._collate(batch)
        if hasattr(self._dataset, "__getitems__"):
            items = self._dataset.__getitems__(indices)
        else:
            items = [self._item(index) for index in indices]
        return (self._collate or default_collate)(items)

    def _item(self, index: int) -> Any:
        with keyed(*self._key, _ITEM, index):
            return self._dataset[index]


def _reads_whole_batches(dataset: object, collate: object) -> bool:
    """Whether to call `get_batch`: not if a `collate_fn` or a subclass's `__getitem__` wants the items."""
    if collate is not None and hasattr(dataset, "__getitem__"):
        return False
    for cls in type(dataset).__mro__:
        if "get_batch" in vars(cls) or "__getitem__" in vars(cls):
            return "get_batch" in vars(cls)
    return hasattr(dataset, "get_batch")
