"""Read, analyse and edit adapters in every convention, with NumPy alone and no model loaded.

Names are imported on first use, so that running an adapter does not pay for the toolkit.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from budwood.lora.adapter import Adapter, Module, Problem
    from budwood.lora.analysis import analyze
    from budwood.lora.baking import bake
    from budwood.lora.checking import check
    from budwood.lora.comparing import diff
    from budwood.lora.conversion import convert
    from budwood.lora.extraction import extract
    from budwood.lora.listing import list_adapters
    from budwood.lora.merging import merge
    from budwood.lora.reading import load
    from budwood.lora.report import Report
    from budwood.lora.resizing import resize
    from budwood.lora.stripping import strip

__all__ = [
    "Adapter",
    "Module",
    "Problem",
    "Report",
    "analyze",
    "bake",
    "check",
    "convert",
    "diff",
    "extract",
    "list_adapters",
    "load",
    "merge",
    "resize",
    "strip",
]

_HOMES = {
    "Adapter": "adapter",
    "Module": "adapter",
    "Problem": "adapter",
    "Report": "report",
    "analyze": "analysis",
    "bake": "baking",
    "check": "checking",
    "convert": "conversion",
    "diff": "comparing",
    "extract": "extraction",
    "list_adapters": "listing",
    "load": "reading",
    "merge": "merging",
    "resize": "resizing",
    "strip": "stripping",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
