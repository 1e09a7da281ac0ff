"""Fine-tune, inspect and serve small language models on an ordinary CPU, without PyTorch."""

import importlib
from typing import Any

_SUBPACKAGES = ("autograd", "data", "errors", "generation", "inference", "io", "lora", "memory", "models", "nn", "optim", "training")
_SOURCES = ("errors", "tensors", "io", "nn", "generation", "training")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"budwood.{name}")
    if not name.startswith("_"):
        for source in _SOURCES:
            try:
                module = importlib.import_module(f"budwood.{source}")
            except ImportError:
                continue
            if name in getattr(module, "__all__", ()):
                return getattr(module, name)
    raise AttributeError(f"module 'budwood' has no attribute {name!r}")
