"""Read, analyse and edit adapters in every convention, with NumPy alone and no model loaded.

`adapter.py` is the one type between files and models, made of the modules of `algebra/`. `targets/` finds
their layers in a base model, `formats/` reads and writes them, `report/` describes them, and `tools/` has
a file for each command. Names are imported on first use, so running an adapter does not pay for the tools.
"""

import importlib
from typing import Any

_HOMES = {
    "Adapter": "adapter",
    "Module": "algebra.module",
    "Problem": "adapter",
    "Report": "report.analysis",
    "analyze": "report.analysis",
    "bake": "tools.baking",
    "check": "tools.checking",
    "convert": "tools.conversion",
    "diff": "tools.comparing",
    "extract": "tools.extraction",
    "list_adapters": "tools.listing",
    "load": "formats.reading",
    "merge": "tools.merging",
    "resize": "tools.resizing",
    "strip": "tools.stripping",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
