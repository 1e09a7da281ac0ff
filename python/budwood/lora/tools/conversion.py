"""`convert`: the same weight changes in another convention."""

from typing import Unpack

from budwood.io.paths import StrPath
from budwood.lora.adapter import Adapter
from budwood.lora.formats.writing import Options, Written, open_inputs, write_adapter
from budwood.lora.targets.prefixes import with_prefix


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
    (source,), path = open_inputs([adapter], output, "convert", options)
    return write_adapter(with_prefix(source, prefix), path, options, expand=expand)
