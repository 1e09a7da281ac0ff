"""Tensors that stay in their files until they are needed."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Protocol, Self

import numpy as np

from budwood.io.layout import TensorEntry
from budwood.lora.algebra.changes import Array
from budwood.lora.algebra.kinds import Shape


@dataclass(frozen=True, slots=True)
class LazyTensor:
    """A tensor that is read, or computed, each time it is needed, and never kept."""

    dtype: str
    shape: Shape
    read: Callable[[], Array]

    @classmethod
    def of(cls, array: Array, dtype: str = "F32") -> Self:
        """Wrap an f32 array that is already in memory."""
        return cls(dtype, array.shape, lambda: array)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def reshaped(self, *shape: int) -> "LazyTensor":
        """The same elements in another shape."""
        return LazyTensor(self.dtype, shape, lambda: self.read().reshape(shape))

    def transposed(self) -> "LazyTensor":
        """The axes reversed."""
        return LazyTensor(self.dtype, self.shape[::-1], lambda: self.read().T)

    def rows(self, index: np.ndarray) -> "LazyTensor":
        """A selection along the first axis."""
        return LazyTensor(self.dtype, (len(index), *self.shape[1:]), lambda: self.read()[index])

    def scaled(self, factor: float) -> "LazyTensor":
        """Multiplied by a number. The result is f32, since a narrower type would round it."""
        return (
            self if factor == 1 else LazyTensor("F32", self.shape, lambda: self.read() * np.float32(factor))
        )


class _File(Protocol):
    @property
    def entries(self) -> Mapping[str, TensorEntry]: ...

    def float32(self, name: str) -> Array: ...

    def release(self) -> None: ...


def lazy_tensors(file: _File) -> dict[str, LazyTensor]:
    """A file's tensors, none of which stays in memory once it has been read."""

    def read(key: str) -> Array:
        values = file.float32(key)
        file.release()
        return values

    return {
        key: LazyTensor(dtype, shape, partial(read, key)) for key, (dtype, shape, _) in file.entries.items()
    }
