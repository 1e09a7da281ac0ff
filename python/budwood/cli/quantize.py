"""`budwood quantize`."""

from pathlib import Path
from typing import Any

from click import option

from budwood.cli import options
from budwood.cli.declaring import choice, subcommand


@subcommand("quantize")
@options.model
@options.out("out", "The folder to write.")
@choice("--weights", ["int4", "int8"], default="int4", help="The matrices' format.")
@option("--calibration", help="Text or training rows to calibrate on.  [default: the model's own samples]")
@option("--adapter", help="An adapter to bake in.")
@option("--tokens", default=16_384, help="How many tokens to calibrate on.")
@option("--seed", default=0, help="Chooses the rows and the samples.")
@options.as_json
def command(model: str, out: Path, as_json: bool, **settings: Any) -> None:
    """Quantise a model once, with calibration, and save it to open at once.

    Example: budwood quantize --model HuggingFaceTB/SmolLM2-135M-Instruct --out smol-int4
    """
    import json

    from budwood.conversion.quantizing import quantize
    from budwood.terminal import printable
    from budwood.wording import file_size

    result = quantize(model, out, **settings)
    if as_json:
        print(json.dumps(vars(result), default=str))
        return
    size = f"{file_size(result.size)}, {result.bits_per_weight:.2f} bits a weight"
    print(printable(f"wrote {result.path} ({size})"))
    if result.calibration_tokens:
        print(
            f"calibrated on {result.calibration_tokens:,} tokens, of which the model sampled "
            f"{result.sampled_tokens:,}"
        )
    print(f"KL from the original: {result.kl:.4f}, on {result.held_out_tokens:,} held-out tokens")
