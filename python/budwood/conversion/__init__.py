"""Writing a whole model in another form, with an adapter baked in.

`source` gives the baked weights one at a time. `exporting` writes them as GGUF, with the metadata of
`describing` and the prompts of `prompting`. `quantizing` writes Budwood's own format, from the text of
`calibration` and by `rounding`.
"""

from budwood.conversion.exporting import Exported, export
from budwood.conversion.quantizing import Quantized, quantize

__all__ = ["Exported", "Quantized", "export", "quantize"]
