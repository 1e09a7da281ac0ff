"""`convert`: the same weight changes in another convention."""

from typing import Unpack

from budwood.io.paths import StrPath
from budwood.lora.adapter import Adapter
from budwood.lora.formats.reading import opened
from budwood.lora.formats.writing import Options, Written, check_output, write_adapter
from budwood.lora.targets.base import with_prefix


def convert(
    adapter: Adapter | StrPath,
    output: StrPath,
    *,
    expand: bool = False,
    prefix: str | None = None,
    **options: Unpack[Options],
) -> Written:
    """Rewrite an adapter for PEFT, kohya, diffusers or GGUF, refusing by name what the target cannot express.

    `expand` writes LoHa, LoKr and full differences as plain factors, exactly, at whatever rank that takes.
    `prefix` changes the start of the modules' names, as `OLD=NEW`.
    """
    source = with_prefix(opened(adapter, options.get("base")), prefix)
    path = check_output(output, [source.path, options.get("base")], options.get("overwrite", False))
    source.require_usable("convert")
    return write_adapter(source, path, options, expand=expand)
