"""A file that holds a model's tensors in a form of its own, shown as if it held the usual floats."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from budwood.io.dtypes import storage_type
from budwood.io.layout import TensorEntry
from budwood.io.paths import excerpt
from budwood.io.reader import MissingTensorError, TensorFile


class ConvertedFile(TensorFile, ABC):
    """Its entries have transformers' names and shapes. A quantised tensor is listed as F32."""

    def __init__(self, path: Path, format: str, entries: Mapping[str, tuple[str, tuple[int, ...]]]) -> None:
        self.path = path
        self.size = path.stat().st_size
        self.format = format
        self.metadata = {}
        self.ignored_globals = self.left_out = ()
        self.entries = {
            name: TensorEntry(dtype, shape, math.prod(shape) * storage_type(dtype, name).itemsize)
            for name, (dtype, shape) in entries.items()
        }
        self._latest: tuple[str, NDArray[Any]] | None = None  # a tensor is read in many pieces

    @abstractmethod
    def _convert(self, name: str) -> NDArray[Any]:
        """The elements that the entry promises."""

    def _entry(self, name: str) -> TensorEntry:
        if name not in self.entries:
            raise MissingTensorError(f"{self.path} has no tensor {excerpt(name)}")
        return self.entries[name]

    def _view(self, name: str) -> NDArray[Any]:
        self._entry(name)
        if self._latest is None or self._latest[0] != name:
            self._latest = None
            self._latest = name, self._convert(name)
        return self._latest[1].view()
