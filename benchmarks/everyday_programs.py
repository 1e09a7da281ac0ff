"""Three example programs under Budwood and, with only their imports changed, under PyTorch.

The libraries draw different numbers from a seed, so both models start from Budwood's weights. They take
turns, and each gets all the cores. With dropout the masks differ, and so do the losses.
"""

import argparse
import contextlib
import io
import re
import statistics
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import budwood as bw

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"

# The file, its model's class, and its options.
PROGRAMS = [
    ("conv_classifier.py", "Classifier", []),
    ("char_lstm.py", "CharLSTM", []),
    ("transformer_encoder.py", "Encoder", ["--dropout", "0"]),
    ("transformer_encoder.py", "Encoder", []),
]


def run(
    library: str, file: str, model: str, options: list[str], weights: dict[str, Any]
) -> list[list[float]]:
    """Each step's loss and milliseconds. The model starts from `weights`, or fills them in if empty."""
    source = re.sub(r"(?m)^(import|from) budwood", rf"\1 {library}", (EXAMPLES / file).read_text())
    program: dict[str, Any] = {"__name__": "example", "__file__": str(EXAMPLES / file)}
    exec(source, program)
    build = program[model]

    def with_shared_weights(*arguments: Any) -> Any:
        built = build(*arguments)
        if not weights:
            weights.update({name: bw.from_dlpack(x).clone() for name, x in built.state_dict().items()})
        built.load_state_dict({name: program["bw"].from_dlpack(x) for name, x in weights.items()})
        return built

    program[model] = with_shared_weights
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        mock.patch.object(sys, "argv", [file, *options]),
    ):
        program["main"]()
    steps = re.findall(r"loss (\S+) in (\S+) ms", output.getvalue())
    return [list(map(float, column)) for column in zip(*steps, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one round of 10 steps in place of three of 30")
    rounds, steps = (1, 10) if parser.parse_args().quick else (3, 30)
    print(f"{bw.get_num_threads()} threads; losses after {steps} steps, and the median step")
    print(f"{'':36} Budwood  PyTorch  largest gap  Budwood ms  PyTorch ms  speed-up")
    for file, model, options in PROGRAMS:
        weights: dict[str, Any] = {}
        losses, times = {}, {"budwood": list[float](), "torch": list[float]()}
        for library in [*times] * rounds:
            losses[library], measured = run(library, file, model, [*options, "--steps", str(steps)], weights)
            times[library] += measured[2:]
        gap = max(abs(a - b) for a, b in zip(*losses.values(), strict=True))
        ours, theirs = map(statistics.median, times.values())
        print(
            f"{' '.join([file, *options]):36} {losses['budwood'][-1]:7.4f} {losses['torch'][-1]:8.4f} "
            f"{gap:12.5f} {ours:11.1f} {theirs:11.1f} {theirs / ours:8.2f}x"
        )


if __name__ == "__main__":
    main()
