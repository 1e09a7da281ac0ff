"""Layers that have their shapes but not yet their weights, which the loader finds by module path."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from budwood import _core, nn
from budwood.tensors import from_numpy

# Modules are built before their shapes are checked, and a damaged config must not fill the memory.
MAX_LAYERS = 1024
MAX_WIDTH = 2**16


def placeholder(*shape: int) -> nn.Parameter:
    """One zero, viewed in a weight's shape. The loader checks the shape and puts the weight in its place."""
    return nn.Parameter(_core.expand(_core.full((), 0.0, _core.DType.float32), shape), requires_grad=False)


def frozen(values: NDArray[Any]) -> nn.Parameter:
    """An f32 copy that is not trained."""
    return nn.Parameter(from_numpy(np.array(values, np.float32, order="C")), requires_grad=False)


def linear(inputs: int, outputs: int, *, bias: bool = False) -> nn.Linear:
    """A linear layer whose weights are still to be loaded."""
    return nn.Linear.from_weight(placeholder(outputs, inputs), placeholder(outputs) if bias else None)


def embedding(rows: int, width: int) -> nn.Embedding:
    """An embedding whose weights are still to be loaded."""
    return nn.Embedding.from_weight(placeholder(rows, width))


def place(root: nn.Module, path: str, module: nn.Module) -> None:
    """Put a module at a dotted path, inside plain modules where the path has none yet."""
    *parents, name = path.split(".")
    for parent in parents:
        if not isinstance(vars(root).get(parent), nn.Module):
            setattr(root, parent, nn.Module())
        root = getattr(root, parent)
    setattr(root, name, module)


class Renamable(nn.Module):
    """A module whose code uses Llama's names for its children, which `names` maps to another family's."""

    def __init__(self, names: Mapping[str, str] | None) -> None:
        super().__init__()
        self._names = dict(names or {})

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(vars(self).get("_names", {}).get(name, name), value)

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, vars(self).get("_names", {}).get(name, name))
