"""What an adapter does to a model's two tables of tokens, the embedding and the head, as PEFT means it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from budwood.errors import FormatError
from budwood.lora.adapter import Adapter
from budwood.lora.algebra.changes import Array
from budwood.lora.algebra.lazy import LazyTensor
from budwood.lora.algebra.module import Module

_WRAPPER = ".token_adapter"
_OPTION = "trainable_token_indices"
_ROWS = "trainable_tokens_delta"  # despite the name, whole rows


class Vocabulary(NamedTuple):
    """A base's embedding and head, in that order: each one's weight by its path."""

    tables: Mapping[str, LazyTensor]
    tied: bool

    def size_for(self, adapter: Adapter) -> int:
        """The number of tokens that the adapter was trained with."""
        rows, width = next(iter(self.tables.values())).shape
        saved = (_saved(adapter, path) for path in self.tables)
        return next((table.shape[0] for table in saved if table and table.shape[1:] == (width,)), rows)

    def resolve(self, adapter: Adapter) -> Adapter:
        """The adapter with each change to a table spelled out as that layer's own module."""
        size, modules = self.size_for(adapter), dict(adapter.modules)
        embedding, head = self.tables
        for path, twin in ((embedding, head), (head, embedding)):
            table = _saved(adapter, path)
            # What was loaded into a tied weight is in both layers; what `modules_to_save` wraps is a copy.
            if not table and self.tied and not _is_wrapped(adapter, twin):
                table = _saved(adapter, twin)
            rows = modules.pop(path + _WRAPPER, None)
            if not rows and self.tied and path == head and not _is_wrapped(adapter, head):
                rows = adapter.modules.get(embedding + _WRAPPER)
            if rows and _ROWS in rows.tensors:
                table = _with_rows(table or resized(self.tables[path], size), rows, adapter)
            if table and path in modules and modules[path].is_product:
                modules[path] = modules[path].with_tensors(base=table)
            elif table:
                modules[path] = Module.replacing(path, table)
        if any(name.endswith(_WRAPPER) for name in modules):
            return adapter
        return replace(
            adapter,
            modules=modules,
            obstacles=tuple(obstacle for obstacle in adapter.obstacles if _OPTION not in obstacle),
            problems=tuple(p for p in adapter.problems if _OPTION not in str(p) and _WRAPPER not in str(p)),
        )


def resized(table: LazyTensor, rows: int) -> LazyTensor:
    """A table cut to so many rows, or padded with zeros."""
    if rows == table.shape[0]:
        return table
    padding = ((0, max(0, rows - table.shape[0])), (0, 0))
    return LazyTensor(table.dtype, (rows, table.shape[1]), lambda: np.pad(table.read()[:rows], padding))


def _saved(adapter: Adapter, path: str) -> LazyTensor | None:
    module = adapter.modules.get(path) or adapter.modules.get(path + _WRAPPER)
    return (module.tensors.get("set_weight") or module.tensors.get("base")) if module else None


def _is_wrapped(adapter: Adapter, path: str) -> bool:
    names = adapter.config.get("modules_to_save")
    return isinstance(names, list) and any(isinstance(name, str) and path.endswith(name) for name in names)


def _with_rows(table: LazyTensor, module: Module, adapter: Adapter) -> LazyTensor:
    rows, path, ids = module.tensors[_ROWS], module.name.removesuffix(_WRAPPER), adapter.config.get(_OPTION)
    if isinstance(ids, dict):
        ids = next((own for name, own in ids.items() if path.endswith(name)), next(iter(ids.values()), None))
    fits = isinstance(ids, list) and all(type(id_) is int and 0 <= id_ < table.shape[0] for id_ in ids)
    if not (fits and rows.shape == (len(ids or ()), table.shape[1])):
        raise FormatError(f"{adapter.path}: `{_OPTION}` fits neither its rows of {path} nor the model's")

    def read() -> Array:
        values = table.read().copy()
        values[ids] = rows.read()
        return values

    return LazyTensor("F32", table.shape, read)
