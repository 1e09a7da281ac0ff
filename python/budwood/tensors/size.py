"""The type of a tensor's shape."""

import math
from typing import Any, SupportsIndex, overload


class Size(tuple[int, ...]):
    """A tuple of sizes that can count its elements. A slice of one is another."""

    __slots__ = ()

    def numel(self) -> int:
        """The product of the sizes."""
        return math.prod(self)

    @overload
    def __getitem__(self, index: SupportsIndex, /) -> int: ...
    @overload
    def __getitem__(self, index: slice, /) -> "Size": ...
    def __getitem__(self, index: SupportsIndex | slice, /) -> Any:
        picked: Any = tuple.__getitem__(self, index)
        return Size(picked) if type(index) is slice else picked
