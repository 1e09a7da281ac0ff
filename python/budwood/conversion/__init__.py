"""Writing a whole model in another form, with an adapter baked in.

`source` gives the baked weights one at a time. `exporting` writes them as GGUF, with the prompts of
`prompting`.
"""

from budwood.conversion.exporting import Exported, export

__all__ = ["Exported", "export"]
