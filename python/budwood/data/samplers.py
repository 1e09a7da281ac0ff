"""Samplers: the order in which a loader visits a dataset. Any iterable of indices is one."""

from collections.abc import Iterator, Sized

from budwood.errors import InvalidArgumentError
from budwood.tensors import Generator, Tensor, arange, cat, randint, randperm


class Sampler:
    """A base for samplers that make an epoch's indices as one tensor, sparing a loader the Python loop."""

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
