"""Fine-tune, inspect and serve small language models on an ordinary CPU, without PyTorch.

Each name is imported when it is first used, so `import budwood` and `budwood --help` cost next to nothing.
`__init__.pyi` shows the same names to type checkers.
"""

import importlib
from typing import Any

from budwood import exports

__version__ = "0.2.0"

_SUBPACKAGES = (
    "autograd",
    "conversion",
    "cuda",
    "data",
    "encoding",
    "errors",
    "generation",
    "inference",
    "io",
    "linalg",
    "lora",
    "memory",
    "models",
    "nn",
    "optim",
    "server",
    "training",
    "utils",
)

# Every other name comes from `budwood.tensors.__all__`.
_EXPORTS = {
    "conversion": ("export", "quantize"),
    "errors": ("BudwoodError",),
    "chat.replies.parser": ("parse_reply",),
    "chat.replies.reply": ("Reply", "ToolCall"),
    "nn": ("Batch", "KVCache", "KVSpec"),
    "io": ("ModelMetadata", "load", "save"),
    "generation": (
        "LLM",
        "AutoregressiveModel",
        "BatchScheduler",
        "Completion",
        "GenerateConfig",
        "RequestId",
        "SamplingStrategy",
        "SchedulerLimits",
        "SpeculationStats",
        "SpeculativeConfig",
        "Update",
        "generate",
        "generate_speculative",
    ),
    "encoding": ("Encoder",),
    "training": ("FinetuneConfig", "evaluate", "finetune"),
}
_HOMES = {name: home for home, names in _EXPORTS.items() for name in names}


def _part(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        value = _part(name)
    elif name in _HOMES:
        value = getattr(_part(_HOMES[name]), name)
    elif name == "__all__":
        value = [*_SUBPACKAGES, *_HOMES, *_part("tensors").__all__]
    elif not name.startswith("_") and name in _part("tensors").__all__:
        value = getattr(_part("tensors"), name)
    else:
        raise exports.lacking(__name__, name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "__version__"]
