"""Read, analyse and edit adapters in every convention, with NumPy alone and no model loaded.

Names are imported on first use, so that running an adapter does not pay for the toolkit.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from budwood.lora.adapter import Adapter, Module, Problem
    from budwood.lora.formats.reading import load
    from budwood.lora.report.analysis import analyze
    from budwood.lora.report.findings import Report
    from budwood.lora.tools.baking import bake
    from budwood.lora.tools.checking import check
    from budwood.lora.tools.comparing import diff
    from budwood.lora.tools.conversion import convert
    from budwood.lora.tools.extraction import extract
    from budwood.lora.tools.listing import list_adapters
    from budwood.lora.tools.merging import merge
    from budwood.lora.tools.resizing import resize
    from budwood.lora.tools.stripping import strip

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
    "Report": "report.findings",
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


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
