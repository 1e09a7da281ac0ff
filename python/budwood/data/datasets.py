"""Datasets: things with a length, whose items are read by index."""

import bisect
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from budwood.errors import FormatError, InvalidArgumentError, NotFoundError, OutOfRangeError, ShapeError
from budwood.tensors import Generator, Tensor, as_tensor, randperm, tensor

_Item = TypeVar("_Item", covariant=True)


class Dataset(Generic[_Item]):
    """An optional base class. A loader needs only `__len__` and one of these methods:

    - `get_batch(indices)`, which returns a finished batch;
    - `__getitems__(indices)`, which returns a list of items to collate;
    - `__getitem__(index)`, which returns one item.

    With workers, several threads call them at once.
    """

    def __getitem__(self, index: int) -> _Item:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")

    def __add__(self, other: "Dataset[Any]") -> "ConcatDataset":
        return ConcatDataset([self, other])


class IterableDataset(Dataset[_Item]):
    """A base for a stream of items. A loader reads it in order, on the caller's thread."""

    def __iter__(self) -> Iterator[_Item]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")


def _common_length(name: str, shapes: list[tuple[int, ...]]) -> int:
    if not shapes or not all(shapes) or len({shape[0] for shape in shapes}) > 1:
        raise ShapeError(f"{name}: expected one or more columns of equally many rows, got shapes {shapes}")
    return shapes[0][0]


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Item i is row i of each tensor. A loader gathers the batches in C++, without the GIL."""

    def __init__(self, *tensors: Tensor | NDArray[Any]) -> None:
        self.tensors = tuple(map(as_tensor, tensors))
        _common_length("TensorDataset", [each.shape for each in self.tensors])

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return tuple(each[index] for each in self.tensors)


class ArrayDataset(Dataset[tuple[Tensor, ...]]):
    """Rows of NumPy arrays, memory maps or `.npy` files, which are mapped. Only the rows asked for are read.

    Batches are converted as by `budwood.tensor`, so float64 becomes float32.
    """

    def __init__(self, *arrays: NDArray[Any] | str | os.PathLike[str]) -> None:
        self.arrays = tuple(
            _mapped(Path(a)) if isinstance(a, (str, os.PathLike)) else np.asarray(a) for a in arrays
        )
        self._length = _common_length("ArrayDataset", [array.shape for array in self.arrays])

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return tuple(tensor(array[index]) for array in self.arrays)

    def get_batch(self, indices: Sequence[int]) -> list[Tensor]:
        """The listed rows of each array."""
        rows = np.asarray(indices, np.int64)
        return [as_tensor(array[rows]) for array in self.arrays]


def _mapped(path: Path) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.lib.format.open_memmap(path, mode="r")  # type: ignore[no-untyped-call, unused-ignore]
    except FileNotFoundError:
        raise NotFoundError(f"{path} does not exist") from None
    except (ValueError, EOFError, IsADirectoryError) as error:
        raise FormatError(
            f"{path} is not a whole .npy file of numbers ({error}); write it with numpy.save"
        ) from None
    return array


class Subset(Dataset[Any]):
    """The listed items of another dataset."""

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset = dataset
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int | slice | list[int]) -> Any:
        if isinstance(index, slice | list):
            places = range(len(self))[index] if isinstance(index, slice) else index
            return self.dataset[[int(self.indices[place]) for place in places]]
        return self.dataset[int(self.indices[index])]


class ConcatDataset(Dataset[Any]):
    """The items of several datasets, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets:
            raise InvalidArgumentError("ConcatDataset needs at least one dataset")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= index < len(self):
            raise OutOfRangeError(f"index {index} is out of range for {len(self)} items")
        index %= len(self)
        part = bisect.bisect_right(self.cumulative_sizes, index)
        return self.datasets[part][index - (self.cumulative_sizes[part - 1] if part else 0)]


def random_split(dataset: Any, lengths: Sequence[float], generator: Generator | None = None) -> list[Subset]:
    """Disjoint random subsets of the given sizes, or of fractions that sum to 1."""
    total = len(dataset)
    sizes = [math.floor(length) for length in lengths]
    if math.isclose(sum(lengths), 1):
        sizes = [math.floor(total * fraction) for fraction in lengths]
        for extra in range(total - sum(sizes)):
            sizes[extra % len(sizes)] += 1
    if sum(sizes) != total or min(sizes, default=0) < 0:
        raise InvalidArgumentError(
            f"random_split: {list(lengths)} sums neither to 1 nor to the {total} items"
        )
    order = randperm(total, generator=generator).tolist()
    return [
        Subset(dataset, order[a:b]) for a, b in itertools.pairwise(itertools.accumulate(sizes, initial=0))
    ]
