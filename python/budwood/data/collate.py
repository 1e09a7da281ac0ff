"""Joining a list of items into a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from budwood.errors import DTypeError, ShapeError
from budwood.tensors import Tensor, as_tensor, stack, tensor


def default_convert(data: Any) -> Any:
    """One item, with its arrays as tensors. A loader without a batch size applies this to each."""
    if isinstance(data, (np.ndarray, np.generic)) and data.dtype.kind not in "OSU":
        return as_tensor(data)
    if isinstance(data, Mapping):
        return {key: default_convert(value) for key, value in data.items()}
    if isinstance(data, (list, tuple)):
        return getattr(data, "_make", list)(map(default_convert, data))
    return data


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack tensors, arrays and numbers; go through dicts, tuples and lists; leave strings in a list."""
    first = batch[0]
    if isinstance(first, (str, bytes)):
        return list(batch)
    if isinstance(first, (int, float, np.generic)):
        return tensor(batch)
    if hasattr(first, "__dlpack__"):
        return stack([item if isinstance(item, Tensor) else as_tensor(item) for item in batch])
    if isinstance(first, Mapping):
        if any(item.keys() != first.keys() for item in batch):
            raise ShapeError(
                f"the items of a batch do not all have the keys {list(first)}; give a collate_fn"
            )
        return {key: default_collate([item[key] for item in batch]) for key in first}
    if isinstance(first, Sequence):
        if len(lengths := set(map(len, batch))) > 1:
            raise ShapeError(
                f"the items of a batch have lengths {sorted(lengths)}; give a collate_fn that pads"
            )
        fields = [default_collate(field) for field in zip(*batch, strict=True)]
        return first._make(fields) if hasattr(first, "_make") else fields
    raise DTypeError(f"items of type {type(first).__name__} cannot be joined into a batch; give a collate_fn")
