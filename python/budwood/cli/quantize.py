"""`budwood quantize`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from budwood.cli import options


def command(
    model: options.Model,
    out: Annotated[Path, options.out("The folder to write.")],
    weights: Annotated[Literal["int4", "int8"], Option(help="The matrices' format.")] = "int4",
    calibration: Annotated[
        str | None, Option(help="Text or training rows to calibrate on.  [default: the model's own samples]")
    ] = None,
    adapter: Annotated[str | None, Option(help="An adapter to bake in.")] = None,
    tokens: Annotated[int, Option(help="How many tokens to calibrate on.")] = 16_384,
    seed: Annotated[int, Option(help="Chooses the rows and the samples.")] = 0,
    as_json: options.Json = False,
) -> None:
    """Quantise a model once, with calibration, and save it to open at once.

    Example: budwood quantize --model HuggingFaceTB/SmolLM2-135M-Instruct --out smol-int4
    """
    import json

    from budwood.conversion.quantizing import quantize
    from budwood.terminal import printable
    from budwood.wording import file_size

    result = quantize(model, out, weights, calibration, adapter, tokens=tokens, seed=seed)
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
