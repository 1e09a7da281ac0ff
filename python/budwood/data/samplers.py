"""Samplers: the order in which a loader visits a dataset. Any iterable of indices is one."""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from types import GenericAlias
from typing import Any, TypeVar

from budwood.checks import whole_number
from budwood.errors import InvalidArgumentError
from budwood.tensors import Generator, Tensor, arange, as_tensor, cat, multinomial, randint, randperm

_Item = TypeVar("_Item")


class Sampler:
    """A base for samplers that make an epoch's indices as one tensor, sparing a loader the Python loop."""

    def __class_getitem__(cls, item: Any) -> GenericAlias:
        return GenericAlias(cls, item)

    def indices(self) -> Tensor:
        """The int64 indices of one epoch."""
        raise NotImplementedError(f"{type(self).__name__} must define indices or __iter__")

    def __iter__(self) -> Iterator[int]:
        indices: list[int] = self.indices().tolist()
        return iter(indices)


class SequentialSampler(Sampler):
    """Every index, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __len__(self) -> int:
        return len(self.data_source)

    def indices(self) -> Tensor:
        """0, 1, 2, ..."""
        return arange(len(self))


class RandomSampler(Sampler):
    """Indices in random order. In a loader and without a `generator`, the seed and epoch fix the order."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        if num_samples is not None and (num_samples < 1 or not len(data_source)):
            raise InvalidArgumentError(f"cannot draw {num_samples} samples from {len(data_source)} items")
        self.data_source = data_source
        self.replacement = replacement
        self.num_samples = num_samples
        self.generator = generator

    def __len__(self) -> int:
        return self.num_samples or len(self.data_source)

    def indices(self) -> Tensor:
        """Independent draws with replacement; otherwise as many permutations as it takes."""
        size, wanted = len(self.data_source), len(self)
        if wanted == size and not (self.replacement and size):
            return randperm(size, generator=self.generator)
        if self.replacement:
            return randint(size, (wanted,), generator=self.generator)
        return cat([randperm(size, generator=self.generator) for _ in range(0, wanted, size)])[:wanted]


class SubsetRandomSampler:
    """The given indices, in random order."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices = indices
        self.generator = generator

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[int]:
        return (int(self.indices[place]) for place in RandomSampler(self, generator=self.generator))


class WeightedRandomSampler(Sampler):
    """Indices drawn in proportion to their weights."""

    def __init__(
        self,
        weights: Tensor | Sequence[float],
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        self.weights = as_tensor(weights).float()
        if self.weights.ndim != 1:
            raise InvalidArgumentError(f"the weights must be a vector, not of shape {self.weights.shape}")
        self.num_samples = whole_number("num_samples", num_samples, least=1)
        self.replacement = replacement
        self.generator = generator

    def __len__(self) -> int:
        return self.num_samples

    def indices(self) -> Tensor:
        """One epoch's draws."""
        return multinomial(self.weights, self.num_samples, self.replacement, generator=self.generator)


class BatchSampler:
    """Another sampler's indices, in lists of `batch_size`."""

    def __init__(self, sampler: Iterable[int], batch_size: int, drop_last: bool) -> None:
        self.sampler: Any = sampler
        self.batch_size = whole_number("batch_size", batch_size, least=1)
        self.drop_last = drop_last

    def __len__(self) -> int:
        return count_batches(len(self.sampler), self.batch_size, self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        return batched(self.sampler, self.batch_size, self.drop_last)


def count_batches(items: int, size: int, drop_last: bool) -> int:
    """How many lists `batched` gives."""
    return (items if drop_last else items + size - 1) // size


def batched(items: Iterable[_Item], size: int, drop_last: bool) -> Iterator[list[_Item]]:
    """Lists of so many items. A shorter one may end them, unless it is dropped."""
    remaining = iter(items)
    while len(batch := list(itertools.islice(remaining, size))) >= (size if drop_last else 1):
        yield batch
